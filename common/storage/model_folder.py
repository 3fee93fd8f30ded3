"""A model on disk: a transformers model, a peft adapter, a finished stage or a checkpoint, all opened the same way."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..quant.plan import Plan, Reader, Site
from ..system.checkpoint_files import MANIFEST, STATE, StateFiles, check_whole, check_whole_together, list_checkpoints
from ..system.errors import UserError
from ..system.files import read_json
from ..system.ranks import say, together, warn
from . import hub
from .descriptions import copy_descriptions, describing_files, other_files
from .hub import Access
from .identity import identity_of_weights
from .layout import Layout
from .packed_files import Packing, UnpackedFiles, read_packing
from .stage_files import PLAN, as_planned, plan_from_json, settled
from .tensor_files import INDEX, TensorFiles
from .weights import Weights, merged_with_adapter, weights_in


@dataclass
class ModelFolder:
    name: str  # a hub name or an absolute path
    revision: str | None
    folder: Path
    layout: Layout
    plan: Plan
    record: dict[str, Any]  # nanoqat.json, or what it would say before the first stage
    base: "ModelFolder | None" = None  # the model that a lone adapter applies to
    packing: Packing | None = None  # of a checkpoint that was published packed
    is_known_whole: bool = False

    @property
    def access(self) -> Access:
        return self.layout.access

    @property
    def config(self) -> Any:
        return self.layout.config

    @property
    def skeleton(self) -> Any:
        """The plain model, without weights."""
        return self.layout.skeleton

    @property
    def sites(self) -> dict[str, Site]:
        return self.layout.sites

    @cached_property
    def projections(self) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.role == "projection"}

    @cached_property
    def tokenizer(self) -> Any:
        if self.base and not (self.folder / "tokenizer_config.json").exists():
            return self.base.tokenizer
        return hub.read_tokenizer(self.folder, self.access)

    @cached_property
    def weights(self) -> Weights:
        """The first use fetches them if they are on the hub, and checks the files."""
        if self.revision:
            if not any(self.folder.glob("*.safetensors")):
                say(f"Fetching the weights of {self.name}.")
            hub.fetch_weights(self.name, self.folder, self.access)
        if self.base:
            return merged_with_adapter(self.base.weights, self.folder, self.layout)
        if (self.folder / MANIFEST).exists():
            return _checkpoint_weights(self)
        files = (
            UnpackedFiles(self.folder, self.packing, self.config.dtype) if self.packing else TensorFiles(self.folder)
        )
        return weights_in(files, self.layout, self.plan)

    @property
    def read(self) -> Reader:
        return self.weights.read

    def check_files(self) -> None:
        _ = self.weights

    def check_files_together(self) -> None:
        """Each rank takes the checksums of its share of a checkpoint."""
        if (self.folder / MANIFEST).exists() and not self.is_known_whole:
            check_whole_together(self.folder)
            self.is_known_whole = True
        together(self.check_files)

    @property
    def descriptions(self) -> dict[str, Path]:
        return describing_files(*(model.folder for model in (self.base, self) if model))

    def described(self, file: str) -> dict[str, Any]:
        return read_json(path) if (path := self.descriptions.get(file)) else {}

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The tokenizer's, and then those of the generation config and of the model's."""
        named = [self.tokenizer.eos_token_id, self.described("generation_config.json").get("eos_token_id")]
        named += [getattr(config, "eos_token_id", None) for config in (self.config, self.config.get_text_config())]
        ids = [index for each in named for index in (each if isinstance(each, list) else [each])]
        return [index for index in dict.fromkeys(ids) if isinstance(index, int) and 0 <= index < len(self.tokenizer)]

    def save_config_and_tokenizer(self, folder: Path, config: Any) -> None:
        copy_descriptions(self.descriptions, folder, config, type(self.layout.published).__name__)

    def files_left_out(self) -> list[str]:
        found = [path.name for model in (self.base, self) if model for path in model.folder.iterdir()]
        on_the_hub = hub.files_on_the_hub(self.name, self.revision) if self.revision else []
        return other_files(found + on_the_hub, self.descriptions)

    def already_on_their_grid(self, plan: Plan) -> list[str]:
        """The layers to which `plan` gives a format that this model was published in."""
        return [name for name, spec in plan.weights.items() if self.packing and spec in self.packing.specs]

    @cached_property
    def identity(self) -> str:
        self.check_files()
        return identity_of_weights(self.folder) + (self.base.identity if self.base else "")

    def fingerprint(self) -> str:
        """What release 0.1 knew its input by, and run.json still has."""
        names = list(self.projections)
        samples = [self.read(f"{name}.weight")[:4] for name in (names[0], names[len(names) // 2], names[-1])]
        sampled = b"".join(sample.double().contiguous().numpy().tobytes() for sample in samples)
        return hashlib.sha256(sampled + json.dumps(self.record.get("codes_sha256")).encode()).hexdigest()[:16]


def open_model(
    name: str, access: Access, flag: str = "--model_name_or_path", revision: str | None = None
) -> ModelFolder:
    """The config's dtype is set to the chain's: the one that a stage recorded, or else the one that --bf16 asks for."""
    folder = hub.locate(name, flag, access, revision)
    name, revision = (str(folder), None) if Path(name).expanduser().is_dir() else (name, folder.name)
    dtype = "bfloat16" if access.bf16 else "float32"
    plan = Plan()
    record: dict[str, Any] = {"original_model": name, "revision": revision, "dtype": dtype, "stages": []}

    if _holds_an_adapter(name, revision, folder, access):
        base = _adapter_base(folder, access)
        record["dtype"] = base.record["dtype"]
        return ModelFolder(name, revision, folder, base.layout, plan, record, base)
    if (folder / MANIFEST).exists():
        manifest = read_json(folder / MANIFEST)
        plan, record = plan_from_json(manifest["plan"]), manifest["record"]
        plan = plan if plan.packed else replace(plan, adapter=None)  # it is merged as it is read
    elif (folder / "nanoqat.json").exists():
        record = read_json(folder / "nanoqat.json")
        plan = plan_from_json(read_json(folder / PLAN))
    elif (folder / "run.json").exists() and "unresolved" in read_json(folder / "run.json"):
        newest = [f", or give a checkpoint such as {path}" for path in list_checkpoints(folder).values()][-1:]
        raise UserError(f"{flag} {name} is an unfinished run. Run its command again to finish it{''.join(newest)}.")
    config = hub.read_config(folder, access)
    packed = [vars(part).pop("quantization_config", None) for part in _with_its_parts(config)]
    packing = next((read_packing(folder, settings) for settings in packed if settings), None)
    for part in _with_its_parts(config):
        part.dtype = getattr(torch, record["dtype"])
    return ModelFolder(name, revision, folder, Layout(config, access), plan, record, packing=packing)


def _with_its_parts(config: Any) -> Iterator[Any]:
    yield config
    for part in filter(None, (getattr(config, key) for key in config.sub_configs)):
        yield from _with_its_parts(part)


def _holds_an_adapter(name: str, revision: str | None, folder: Path, access: Access) -> bool:
    """Some tools leave the base model's config.json beside an adapter, and some an adapter beside merged weights."""
    has_adapter, has_config = ((folder / file).exists() for file in ("adapter_config.json", "config.json"))
    if not (has_adapter and has_config):
        return has_adapter
    if revision and not (folder / INDEX).exists():
        hub.fetch_weights(name, folder, access)
    if not any(any(folder.glob(pattern)) for pattern in ("model*.safetensors*", "pytorch_model*")):
        return True
    if access.reads_as_released:
        warn(f"the adapter in {folder} is not applied, since the run began without it.")
        return False
    raise UserError(
        f"{folder} holds whole weights and an adapter_config.json, and nothing says whether the adapter is merged. If "
        "it is, remove the adapter's files. If not, move them to a folder of their own, and give that."
    )


def open_original(model: ModelFolder, moved_to: str | None) -> ModelFolder:
    """The model that the chain started from."""
    name, revision, access = model.record["original_model"], model.record["revision"], model.access
    if moved_to:
        original = open_model(moved_to, access, "--original_model")
        if original.sites.keys() != model.sites.keys() or any(s != model.sites[n] for n, s in original.sites.items()):
            raise UserError(f"--original_model {moved_to} has other layers than {model.name}. Give its original.")
        return original
    if not model.record["stages"]:
        return model
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise UserError(f"The chain's first model is no longer at {name}. Say where it is with --original_model.")
    return open_model(name, access, "The chain's first model", revision)


def _adapter_base(folder: Path, access: Access) -> ModelFolder:
    if any((folder.parent / marker).exists() for marker in ("nanoqat.json", MANIFEST)):
        fix = f"Give {folder.parent} instead."
        raise UserError(f"{folder} needs the weights and scales that it was trained with. {fix}")
    settings = read_json(folder / "adapter_config.json")
    if not settings.get("base_model_name_or_path"):
        raise UserError(f"{folder / 'adapter_config.json'} has no base_model_name_or_path. Fill it in.")
    base = open_model(settings["base_model_name_or_path"], access, f"{folder}'s base model", settings.get("revision"))
    if base.plan.packed:
        fix = f"Give {base.name} instead."
        raise UserError(f"{folder} applies to packed weights, which it cannot be merged into. {fix}")
    return base


def _check_frozen(checkpoint: ModelFolder, place: str, is_same: bool) -> None:
    if not is_same:
        problem = (
            f"{checkpoint.folder} holds an adapter, and the weights in {place} are not those that it was trained on."
        )
        raise UserError(f"{problem} Put those back, or use the finished stage.")


def _checkpoint_weights(model: ModelFolder) -> Weights:
    if not model.is_known_whole:
        check_whole(model.folder)
    manifest, files = read_json(model.folder / MANIFEST), StateFiles(model.folder)
    saved, aliases, trained = files.names(), manifest["aliases"], set(manifest["trained"])
    plan, dtype, base = plan_from_json(manifest["plan"]), model.config.dtype, None
    # An adapter's checkpoint does not repeat the frozen weights: the run's calibrated start, or else its input.
    frozen, where = None, manifest["frozen"] or {}
    if "model" in where:
        as_released = model.record["stages"][-1]["flags"].get("reads_as_released", True)
        access = replace(model.access, reads_as_released=as_released)
        source = open_model(where["model"], access, f"{model.folder}'s base model", where["revision"])
        recorded = where.get("identity") or model.record["stages"][-1]["flags"]["input_fingerprint"]
        _check_frozen(
            model, source.name, recorded == (source.identity if "identity" in where else source.fingerprint())
        )
        base, frozen = source.weights, source.read
    elif where and not (start := model.folder.parent / where["folder"]).is_dir():
        raise UserError(f"{model.folder} holds an adapter, whose frozen weights belong in {start}. Copy that too.")
    elif where:
        frozen = TensorFiles(start).read
        _check_frozen(model, str(start), where.get("identity") in (None, identity_of_weights(start)))

    def read(name: str) -> Tensor:
        if name not in aliases and name.removesuffix(".weight") in aliases:  # bare experts that the run left alone
            return read(name.removesuffix(".weight")).mT
        if frozen and aliases[name] not in saved:
            return as_planned(frozen, plan, model.sites)(aliases[name])
        tensor = files.read(aliases[name])
        return tensor.to(dtype) if aliases[name] in trained else tensor

    read_settled, beside = settled(read, aliases, plan, dtype), TensorFiles(model.folder / STATE)
    if base or beside.names:
        return base._replace(read=read_settled) if base else Weights(read_settled, beside.shapes, beside.read)
    # Release 0.1 kept a tower among the trained tensors.
    towers = {n: t for n, t in model.skeleton.state_dict().items() if n in aliases and n not in model.layout.names}
    pieces = {key: (n, piece.shape) for n, t in towers.items() for key, piece in model.layout.to_disk(n, t).items()}
    shapes = {key: tuple(shape) for key, (_, shape) in pieces.items()}
    return Weights(read_settled, shapes, lambda key: model.layout.to_disk(pieces[key][0], read(pieces[key][0]))[key])
