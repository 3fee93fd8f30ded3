"""Turn what format version 1 stored into today's form, as it is read. No other file knows an older form.

Version 1 has two forms. The first (commit eb1cc77) lacks `reads_as_released` in its settings. The second (9a7eb1b)
added to it under the same number. Nothing here changes a file.
"""

import hashlib
import io
import json
import pickle
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..quant.plan import Reader
from ..system.errors import UserError, first_line
from ..system.files import FORMAT_VERSION, read_json
from ..system.shards import Piece, SavedState
from .tensor_files import weight_files

# What the first form did, where its settings do not say.
_UNSTATED: dict[str, Any] = {"teacher_model": None, "router_loss_weight": None, "own_text_share": 0.0}
_UNSTATED |= {"own_text_size": (128, 128), "sized_rules": None, "cells_a_step": None, "packed_length": None}
_UNSTATED |= {"quantize_after": 0}
_SAMPLED, _ROWS = "sampled weights", "sampled rows of weights"  # all that the second and first form knew a model by


def _is_old(stored: dict[str, Any]) -> bool:
    return stored.get("format_version") == 1


def read_settings(file: Path) -> dict[str, Any]:
    """Read a run.json. Version 1 stored its plan only once calibration was over, so that may be None."""
    settings = read_json(file)
    if not (_is_old(settings) and "script" in settings):
        return _with_relative_rates(settings) if "cells_a_step" in settings else settings
    plan, start = None, file.parent / "start/plan.json"
    for path in [start] if start.exists() else file.parent.glob("checkpoint-*/checkpoint.json"):
        with suppress(UserError):
            plan = read_json(path) if path == start else read_json(path)["plan"]
    return _settings(settings) | {"plan": plan}


def _settings(old: dict[str, Any]) -> dict[str, Any]:
    identities = {role: {_SAMPLED: value} for role, value in old.get("identities", {}).items()}
    data = {"rows": old.get("data_fingerprint"), "reader": 1 if old.get("reads_as_released", True) else 2}
    added = {"identities": identities or {"input": {_ROWS: old.get("input_fingerprint")}}, "data": data}
    added |= {"format_version": FORMAT_VERSION, "casts_kv": False, "teacher_revision": None, "named_files": {}}
    added |= {"script_sha256": None, "towards": None, "unresolved": old["unresolved"] | {"quantize_after": None}}
    return _with_relative_rates(_UNSTATED | old | added)


def _with_relative_rates(old: dict[str, Any]) -> dict[str, Any]:
    """Only quantized weights had a rate of their own, `cells_a_step`, which did not depend on calibration's error."""
    rates = old["cells_a_step"] and {"quantized": old["cells_a_step"], "error": 1.0}
    return {name: value for name, value in old.items() if name != "cells_a_step"} | {"relative_rates": rates}


def read_record(file: Path) -> dict[str, Any]:
    """Read a nanoqat.json."""
    record = read_json(file)
    return _record(record) if _is_old(record) else record


def _record(old: dict[str, Any]) -> dict[str, Any]:
    stages = [stage | {"flags": _settings(stage["flags"])} for stage in old["stages"]]
    original = {_SAMPLED: old["original_identity"]} if old.get("original_identity") else {}
    return old | {"stages": stages, "original_identity": original, "weights": "."}


def read_manifest(file: Path) -> dict[str, Any]:
    """Read a checkpoint.json."""
    old = read_json(file)
    if not _is_old(old):
        return old
    flags, frozen = old["record"]["stages"][-1]["flags"], old["frozen"]
    if frozen:
        unrecorded = {_ROWS: flags["input_fingerprint"]} if "model" in frozen else {}
        frozen = frozen | {"identity": {_SAMPLED: frozen["identity"]} if "identity" in frozen else unrecorded}
    described = (text.partition(" on groups of ") for text in old.get("optimizers", ["AdamW"]))
    optimizers = [{"class": name, "groups": json.loads(sizes or "null")} for name, _, sizes in described]
    # The script's own loss was never evaluated, so the run goes on with the figure that it has for its start.
    has_kl = flags.get("teacher_model") == "self" and flags.get("label_loss_weight", 0) < 1
    progress = old["progress"] | {"criterion": "kl" if has_kl else "loss"}
    changed = {"record": _record(old["record"]), "frozen": frozen, "optimizers": optimizers, "progress": progress}
    return old | changed | {"has_custom_codes": False}


def read_export_record(file: Path, source: str, source_digest: str) -> dict[str, Any]:
    """Read an export.json. Version 1 kept the source's name or path, where today's keeps a hash of that."""
    record = read_json(file)
    is_same = record.get("model_name_or_path") in (source, str(Path(source).resolve()))
    return {"source": source_digest if is_same else None} | record


class _IndexUnpickler(pickle.Unpickler):
    """Builds the classes of a torch distributed checkpoint's index, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name in ("PosixPath", "WindowsPath"):
            return lambda *parts: None  # where it was written
        classes = (
            "Metadata|MetadataIndex|StorageMeta|TensorProperties|(Tensor|Chunk)StorageMetadata|_MEM_FORMAT_ENCODING"
        )
        allowed = rf"torch\.distributed\.checkpoint\.(metadata:({classes})|filesystem:_StorageInfo)"
        allowed += r"|torch:Size|torch\.serialization:_get_layout"
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or re.fullmatch(allowed, f"{module}:{name}")):
            raise pickle.UnpicklingError(f"it calls {module}.{name}")
        return super().find_class(module, name)


def read_state(folder: Path, manifest: dict[str, Any]) -> SavedState | None:
    """Read a torch distributed checkpoint, whose index is a pickle. None if the checkpoint is in today's form."""
    if not _is_old(manifest):
        return None
    pieces: dict[str, list[Piece]] = {}
    try:
        index = _IndexUnpickler(io.BytesIO((folder / ".metadata").read_bytes())).load()
        places = {(key.fqn, tuple(key.offset)): place for key, place in index.storage_data.items()}
        for name, entry in index.state_dict_metadata.items():
            for offsets, sizes in sorted((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks):
                pieces.setdefault(name, []).append(Piece(sizes, partial(_read_chunk, folder, places[name, offsets])))
    except Exception as error:  # a pickle can fail in any way
        raise _not_plain(folder / ".metadata", error) from None
    unsharded = {name: state for path in folder.glob("rank-*.pt") for name, state in _load(path, path).items()}
    if not unsharded:  # the first form kept AdamW's moments, and the count of updates
        trained = {name.removeprefix("optimizer.").rpartition(".")[0] for name in pieces if name.startswith("optim")}
        unsharded = {name: {"step": torch.tensor(float(manifest["progress"]["updates"]))} for name in trained}
    return SavedState(pieces, unsharded)


def _read_chunk(folder: Path, place: Any) -> Tensor:
    with (path := folder / Path(place.relative_path).name).open("rb") as file:
        file.seek(place.offset)
        return _load(io.BytesIO(file.read(place.length)), path)


def _load(source: Any, path: Path) -> Any:
    try:
        return torch.load(source, "cpu", weights_only=True, mmap=source is path)
    except pickle.UnpicklingError as error:
        raise _not_plain(path, error) from None


def _not_plain(path: Path, error: Exception) -> UserError:
    problem = f"{path} holds more than a checkpoint's data, or is damaged ({first_line(error):.80})."
    return UserError(f"{problem} Nothing in it was run. Use another checkpoint.")


def towers_among_the_trained(manifest: dict[str, Any], layout: Any, read: Reader) -> tuple[dict, Reader] | None:
    """Return the shapes and a reader of what predicts no text, where the first form saved that with the rest."""
    names = manifest["aliases"].keys() - layout.names if _is_old(manifest) else set()
    towers = {name: tensor for name, tensor in layout.skeleton.state_dict().items() if name in names}
    pieces = {key: (name, piece) for name in towers for key, piece in layout.to_disk(name, towers[name]).items()}
    shapes = {key: tuple(piece.shape) for key, (_, piece) in pieces.items()}
    return (shapes, lambda key: layout.to_disk(pieces[key][0], read(pieces[key][0]))[key]) if towers else None


def identity_as_recorded(recorded: dict[str, str], folder: Path, model: Any = None) -> dict[str, str] | None:
    """Identify a folder's weights in the way that `recorded` did, if that is one of version 1's."""
    if _SAMPLED in recorded:
        folders = [folder, model.base.folder] if model and model.base else [folder]
        return {_SAMPLED: "".join(map(_sampled_weights, folders))}
    if _ROWS not in recorded:
        return None
    # The first form took a router below the experts' sibling for a projection, and found no bare experts.
    parents = {name: model.skeleton.get_submodule(name.rpartition(".")[0]) for name in model.layer_infos}
    nested = {
        name
        for name, info in model.layer_infos.items()
        if info.kind == "router" and not hasattr(parents[name], "experts")
    }
    names = [
        name
        for name, info in model.layer_infos.items()
        if name in nested or (name in model.projections and not info.is_bare)
    ]
    samples = [model.read(f"{name}.weight")[:4] for name in (names[0], names[len(names) // 2], names[-1])]
    sampled = b"".join(sample.double().contiguous().numpy().tobytes() for sample in samples)
    return {_ROWS: hashlib.sha256(sampled + json.dumps(model.record.get("codes_sha256")).encode()).hexdigest()[:16]}


def _sampled_weights(folder: Path) -> str:
    if (folder / "checkpoint.json").exists():
        parts = [json.dumps(read_json(folder / "checkpoint.json")["checksums"], sort_keys=True)]
    else:
        folders = (folder / name for name in (".", "quantization", "masks", "adapter_model"))
        parts = [part for each in folders for path in weight_files(each) for part in _sampled_tensors(path)]
    return hashlib.sha256("".join(sorted(parts)).encode()).hexdigest()[:32]


def _sampled_tensors(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            spans = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
        else:
            size = path.stat().st_size
            spans = {str(part): (size * part // 1024, size * (part + 1) // 1024) for part in range(1024)}
        first = file.tell()
        for name, (start, end) in spans.items():
            hashed, length = hashlib.sha256(f"{name} {end - start}".encode()), min(1 << 14, end - start)
            for place in (start, (start + end - length) // 2, end - length):
                file.seek(first + place)
                hashed.update(file.read(length))
            yield hashed.hexdigest()


_WEIGHTS = "model.safetensors model.safetensors.index.json model-?????-of-?????.safetensors model-?????.safetensors"
_ADAPTER = "adapter_model/adapter_model.safetensors adapter_model/adapter_config.json adapter_model/README.md"
_COPIED = """config.json generation_config.json tokenizer.json tokenizer_config.json tokenizer.model vocab.json
    vocab.txt special_tokens_map.json added_tokens.json merges.txt chat_template.jinja additional_chat_templates"""
_OF_A_RUN = f"""run.json nanoqat.json metrics.json log.jsonl report.png formats.yaml README.md recipe/recipe.yaml
    quantization/plan.json quantization/layers.json quantization/model*.safetensors* masks/model*.safetensors*
    start/block-????.safetensors start/outside.safetensors start/plan.json weighing/start/* own-text/*.jsonl
    tensorboard/events.out.tfevents.* saving.partial/**/* {_WEIGHTS} {_ADAPTER}"""


def files_written(folder: Path) -> list[str]:
    """List the files that a run or an export of version 1 wrote there. Its records name some, and imply the others."""
    patterns: list[str] = []
    with suppress(UserError, AttributeError):
        export = read_json(folder / "export.json")
        if export.get("model_name_or_path"):
            safetensors = [*_WEIGHTS.split(), *_COPIED.split(), "adapter_model"]
            implied = {"gguf": ["model.gguf"], "modelopt": [*safetensors, "hf_quant_config.json"]}
            patterns = [
                "export.json",
                "README.md",
                *export.get("files", implied.get(export.get("format"), safetensors)),
            ]
    with suppress(UserError, AttributeError):
        settings = read_json(folder / "run.json")
        if "unresolved" in settings and settings.get("format_version", 1) == 1:
            copied = settings.get("files", _COPIED.split())
            patterns += [*_OF_A_RUN.split(), *copied]
            inside = ["checkpoint.json", "state/*", *copied, *_ADAPTER.split()]
            patterns += [
                f"{path.parent.name}/{name}" for path in folder.glob("checkpoint-*/checkpoint.json") for name in inside
            ]
    patterns += _ADAPTER.split() if "adapter_model" in patterns else []
    patterns += [f"{each}/*.jinja" for each in patterns if each.endswith("additional_chat_templates")]
    found = (path for pattern in patterns if not Path(pattern).is_absolute() for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in found if path.is_file()]
