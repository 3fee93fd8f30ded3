"""Where rows come from: files, folders, globs and the hub."""

import glob
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..system.errors import Interrupted, NotFound, UserError, did_you_mean, first_line
from .files import Records, columnar, kind_of, read_file
from .rows import Columns

_KINDS = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv", ".txt", ".text", ".md")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev|eval", "test": "test|testing"}
_HUB_NAMES = {"Daring-Anteater": "nvidia/Daring-Anteater"}


class Source(NamedTuple):
    name: str
    kind: str  # "files", "saved" (by save_to_disk), "repository" (a local one) or "hub"
    files: tuple[str, ...]
    version: str  # changes with the content, but not when a file is merely touched
    stamp: str  # changes whenever the content may have
    config: str | None = None
    splits: tuple[str, ...] = ()  # those that will do, best first; "*" is the only split there is
    note: str = ""
    given: str = ""  # the name as the user wrote it


def find_source(name: str, config: str | None, split: str | None, for_eval: bool, cache_dir: str | None) -> Source:
    splits = (split,) if split else ("validation", "test", "*") if for_eval else ("train", "*")
    path, note = Path(os.path.expanduser(name)), ""
    if path.is_dir():
        everything = sorted(file for file in path.rglob("*") if file.is_file())
        everything = [file for file in everything if not re.search(r"(^|/)(\.|__)", str(file.relative_to(path)))]
        card = path / "README.md"
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return Source(str(path), "saved", *_stamp(everything), splits=splits)
        if card.exists() and b"\nconfigs:" in card.read_bytes():
            return Source(str(path), "repository", *_stamp(everything), config, splits)
        names = [str(file.relative_to(path)) for file in everything if not _NOT_DATA.fullmatch(file.name)]
        data = [file for file in names if kind_of(file) in _KINDS]
        if not split:
            data = _without_other_splits(data, for_eval, name)
        files = [path / file for file in _of_split(data, splits, name)]
        if not files:
            raise UserError(f"The folder {name} holds no data files ({', '.join(_KINDS)}). Check the path.")
        note = f"{len(files)} of its {len(names)} files, from {files[0].name} on" if len(files) < len(names) else ""
        return Source(name, "files", *_stamp(files), splits=splits, note=note)
    if path.exists() and not path.is_file():
        raise UserError(f"{name} is a pipe or a device, and data is read more than once. Save it to a file.")
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    if files := [file for file in matches if file.is_file()]:
        return Source(name, "files", *_stamp(files))
    nearby = did_you_mean(path.name, [file.name for file in path.parent.glob("*") if kind_of(file.name) in _KINDS])
    if kind_of(name) in _KINDS or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(:[\w.-]+)?", name):
        raise NotFound(f"There is no data file or folder {name}. Check the path.{nearby}")
    name, _, own_config = name.partition(":")
    name = _HUB_NAMES.get(name, name)
    revision = _hub_revision(name, cache_dir, nearby)
    return Source(name, "hub", (), revision, f"{name}@{revision}", own_config or config, splits)


def _stamp(files: list[Path]) -> tuple[tuple[str, ...], str, str]:
    stats = {file.resolve(): file.stat() for file in files}
    stamp = repr([(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()])
    return tuple(map(str, files)), f"{sum(stat.st_size for stat in stats.values())} bytes", stamp


def _without_other_splits(names: list[str], for_eval: bool, folder: str) -> list[str]:
    """A file belongs to the split that its path names last, as in train_test_split/test.jsonl."""

    def is_for_eval(name: str) -> bool | None:
        words = re.findall(f"(?<![a-z])({'|'.join(_SPLIT_WORDS.values())})(?![a-z])", name.lower())
        return not words[-1].startswith("train") if words else None

    fitting = [name for name in names if is_for_eval(name) in (for_eval, None)]
    if names and not (fitting or for_eval):
        problem = f"Every data file in {folder} is named for validation or testing, such as {names[0]}."
        raise UserError(f"{problem} To train on them all the same, name the files, or give --dataset_split.")
    return fitting or names


def _of_split(names: list[str], splits: tuple[str, ...], folder: str) -> list[str]:
    """A folder with train.jsonl and test.jsonl has splits, and training must not read the second."""
    for split in splits:
        word = re.compile(f"(?<![a-z])({_SPLIT_WORDS.get(split, re.escape(split))})(?![a-z])", re.IGNORECASE)
        if chosen := [name for name in names if split == "*" or word.search(name)]:
            return chosen
    if names:
        raise UserError(f"No file in {folder} is named for the split {splits[0]!r}. It has {', '.join(names[:8])}.")
    return []


def _hub_revision(name: str, cache_dir: str | None, nearby: str) -> str:
    """The newest commit; without the hub, the one last seen, so that a login node can prepare an offline job."""
    import huggingface_hub as hub

    try:
        return hub.resolve_revision(name, repo_type="dataset", cache_dir=cache_dir).resolved
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError):
        fix = f"Check the name; for a private or gated one, run `hf auth login`.{nearby}"
        raise NotFound(f"{name} is not a file or folder here, nor a data set on the hub you may read. {fix}") from None
    except Exception as error:  # whatever the hub's HTTP library raises
        if hub.constants.HF_HUB_OFFLINE:
            return ""
        raise NotFound(
            f"{name} is not a file or folder here, and the hub at {hub.constants.ENDPOINT} cannot be reached "
            f"({first_line(error.__cause__ or error):.200}). Check the name and the network, or give a local copy; "
            f"HF_HUB_OFFLINE=1 uses one that is already downloaded.{nearby}"
        ) from None


def read_source(source: Source, columns: Columns, encoding: str | None, cache_dir: str | None, lazily: bool) -> Records:
    """`lazily` reads from the hub as rows are needed, instead of downloading all first."""
    name = source.name
    try:
        if source.kind != "files":
            yield from columnar(name, _load_dataset(source, cache_dir, lazily).with_format(None))
            return
        for name in source.files:
            yield from read_file(name, columns, encoding)
    except (UserError, Interrupted):
        raise
    except Exception as error:  # decompressors, Arrow and datasets have errors of their own for damaged input
        problem = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        fix = "Check that it is whole and readable"
        fix = fix if source.kind == "files" else "Check it, and --dataset_config and --dataset_split"
        raise UserError(f"Cannot read {name}: {problem:.600}. {fix}.") from None


def _load_dataset(source: Source, cache_dir: str | None, lazily: bool) -> Any:
    import datasets

    if source.kind == "saved":
        splits = datasets.load_from_disk(source.name)
        splits = splits if isinstance(splits, dict) else {"train": splits}
    else:
        options = {"name": source.config, "cache_dir": cache_dir}
        options["revision"] = source.version or None if source.kind == "hub" else None
        if re.search(r"[\[+]", source.splits[0]):  # as in train[:10%]
            return datasets.load_dataset(source.name, split=source.splits[0], **options)
        streaming = source.kind == "repository" or (lazily and not datasets.config.HF_HUB_OFFLINE)
        splits = datasets.load_dataset(source.name, streaming=streaming, **options)
    for split in source.splits:
        if split in splits or (split == "*" and len(splits) == 1):
            return splits[split if split in splits else next(iter(splits))]
    fix = "Name one with --dataset_split or --eval_split."
    raise UserError(f"{source.name} has no split {source.splits[0]!r}, only {', '.join(map(str, splits))}. {fix}")
