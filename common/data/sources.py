"""Finds and reads what a name in --dataset stands for: a file, a folder, a glob, or a data set on the hub.

If some of a folder's files are named for the split, only those are read. A `save_to_disk` folder, a clone and a name on
the hub go through `datasets`, and their split may be a slice such as `train[:10%]`.
"""

import glob
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..system.errors import Interrupted, NotFound, UserError, did_you_mean, first_line
from .files import Records, arrow_rows, kind_of, read_file
from .rows import Columns

_KINDS = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".csv", ".tsv", ".txt", ".text", ".md")
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)(\.\w+)?", re.IGNORECASE)
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev|eval", "test": "test|testing"}
_HIDDEN = re.compile(r"(^|/)(\.|__)")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(:[\w.-]+)?")  # [owner/]name[:config]
_HUB_ALIASES = {"Daring-Anteater": "nvidia/Daring-Anteater"}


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
    """Work out what a name stands for, without reading its rows. Local files come before the hub."""
    splits: tuple[str, ...] = ("validation", "test", "*") if for_eval else ("train", "*")
    if split:
        splits = (split,)
    path = Path(os.path.expanduser(name))
    if path.is_dir():
        everything = sorted(file for file in path.rglob("*") if file.is_file())
        everything = [file for file in everything if not _HIDDEN.search(str(file.relative_to(path)))]
        card = path / "README.md"
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            return Source(str(path), "saved", *_stamp(everything), splits=splits)
        if card.exists() and b"\nconfigs:" in card.read_bytes():
            return Source(str(path), "repository", *_stamp(everything), config, splits)
        names = [str(file.relative_to(path)) for file in everything if not _NOT_DATA.fullmatch(file.name)]
        data = [file for file in names if kind_of(file) in _KINDS]
        if not split:
            data = _without_other_splits(data, for_eval, name)
        files = [path / file for file in _files_of_split(data, splits, name)]
        if not files:
            raise UserError(f"The folder {name} holds no data files ({', '.join(_KINDS)}). Check the path.")
        note = f"{len(files)} of its {len(names)} files, from {files[0].name} on" if len(files) < len(names) else ""
        return Source(name, "files", *_stamp(files), splits=splits, note=note)

    if path.exists() and not path.is_file():
        raise UserError(f"{name} is a pipe or a device, and data is read more than once. Save it to a file.")
    matches = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    files = [file for file in matches if file.is_file()]
    if files:
        return Source(name, "files", *_stamp(files))

    nearby = did_you_mean(path.name, [file.name for file in path.parent.glob("*") if kind_of(file.name) in _KINDS])
    if kind_of(name) in _KINDS or not _HUB_NAME.fullmatch(name):
        raise NotFound(f"There is no data file or folder {name}. Check the path.{nearby}")
    name, _, own_config = name.partition(":")
    name = _HUB_ALIASES.get(name, name)
    revision = _hub_revision(name, cache_dir, nearby)
    return Source(name, "hub", (), revision, f"{name}@{revision}", own_config or config, splits)


def _stamp(files: list[Path]) -> tuple[tuple[str, ...], str, str]:
    """Return the `files`, `version` and `stamp` of a Source that is made of these files."""
    stats = {file.resolve(): file.stat() for file in files}
    stamp = repr([(str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()])
    return tuple(map(str, files)), f"{sum(stat.st_size for stat in stats.values())} bytes", stamp


def _without_other_splits(names: list[str], for_eval: bool, folder: str) -> list[str]:
    """Drop the training files if this is for evaluation, and otherwise the validation and test files.

    A file belongs to the split that its path names last, as in train_test_split/test.jsonl.
    """

    def is_for_eval(name: str) -> bool | None:
        words = re.findall(f"(?<![a-z])({'|'.join(_SPLIT_WORDS.values())})(?![a-z])", name.lower())
        return not words[-1].startswith("train") if words else None

    fitting = [name for name in names if is_for_eval(name) in (for_eval, None)]
    if names and not (fitting or for_eval):
        problem = f"Every data file in {folder} is named for validation or testing, such as {names[0]}."
        raise UserError(f"{problem} To train on them all the same, name the files, or give --dataset_split.")
    return fitting or names


def _files_of_split(names: list[str], splits: tuple[str, ...], folder: str) -> list[str]:
    """Return the files that are named for the first of `splits` that has any, such as train.jsonl for "train"."""
    for split in splits:
        word = re.compile(f"(?<![a-z])({_SPLIT_WORDS.get(split, re.escape(split))})(?![a-z])", re.IGNORECASE)
        chosen = [name for name in names if split == "*" or word.search(name)]
        if chosen:
            return chosen
    if names:
        raise UserError(f"No file in {folder} is named for the split {splits[0]!r}. It has {', '.join(names[:8])}.")
    return []


def _hub_revision(name: str, cache_dir: str | None, nearby: str) -> str:
    """Return a data set's newest commit, or the one last seen if the hub is out of reach.

    That lets a login node prepare the data for a job that has no network.
    """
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
    """Yield the rows of a source. With `lazily`, the hub's are fetched as they are needed, and not all at first."""
    name = source.name
    try:
        if source.kind != "files":
            yield from arrow_rows(name, _load_dataset(source, cache_dir, lazily).with_format(None))
            return
        for name in source.files:
            yield from read_file(name, columns, encoding)
    except (UserError, Interrupted):
        raise
    except Exception as error:  # decompressors, Arrow and datasets have errors of their own for damaged input
        problem = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        if source.kind == "files":
            fix = "Check that it is whole and readable"
        else:
            fix = "Check it, and --dataset_config and --dataset_split"
        raise UserError(f"Cannot read {name}: {problem:.600}. {fix}.") from None


def _load_dataset(source: Source, cache_dir: str | None, lazily: bool) -> Any:
    """Load the source's split with the `datasets` library."""
    import datasets

    if source.kind == "saved":
        splits = datasets.load_from_disk(source.name)
        splits = splits if isinstance(splits, dict) else {"train": splits}
    else:
        revision = source.version if source.kind == "hub" and source.version else None
        options = {"name": source.config, "cache_dir": cache_dir, "revision": revision}
        if re.search(r"[\[+]", source.splits[0]):  # as in train[:10%]
            return datasets.load_dataset(source.name, split=source.splits[0], **options)
        streaming = source.kind == "repository" or (lazily and not datasets.config.HF_HUB_OFFLINE)
        splits = datasets.load_dataset(source.name, streaming=streaming, **options)
    for split in source.splits:
        if split in splits:
            return splits[split]
        if split == "*" and len(splits) == 1:
            return next(iter(splits.values()))
    fix = "Name one with --dataset_split or --eval_split."
    raise UserError(f"{source.name} has no split {source.splits[0]!r}, only {', '.join(map(str, splits))}. {fix}")
