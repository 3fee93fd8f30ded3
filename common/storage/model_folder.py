"""A model on disk: a transformers model, a peft adapter, a finished stage or a checkpoint, all opened the same way."""

import copy
import hashlib
import json
import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..model.architecture import find_sites
from ..model.projection import merged_weight
from ..quant.plan import Plan, Reader, Site
from ..system.checkpoint_files import MANIFEST, StateFiles, check_whole, check_whole_together, list_checkpoints
from ..system.errors import UserError
from ..system.files import read_json
from ..system.ranks import say, together
from . import hub
from .adapters import read_adapter
from .hub import Access, empty_model
from .stage_files import PLAN, SUBFOLDERS, as_planned, plan_from_json, settled
from .tensor_files import TensorFiles, memory_reader


@dataclass
class ModelFolder:
    name: str  # a hub name or an absolute path
    revision: str | None
    folder: Path
    access: Access
    config: Any
    plan: Plan
    record: dict[str, Any]  # nanoqat.json, or what it would say before the first stage
    base: "ModelFolder | None" = None  # the model that a lone adapter applies to
    is_known_whole: bool = False

    @cached_property
    def skeleton(self) -> Any:
        """The plain model, without weights."""
        return empty_model(self.config, self.access)

    @cached_property
    def sites(self) -> dict[str, Site]:
        return find_sites(self.skeleton)

    @cached_property
    def projections(self) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if site.role == "projection"}

    @cached_property
    def tokenizer(self) -> Any:
        if self.base and not (self.folder / "tokenizer_config.json").exists():
            return self.base.tokenizer
        return hub.read_tokenizer(self.folder, self.access)

    @cached_property
    def read(self) -> Reader:
        """The first use fetches the weights if they are on the hub, and checks the files."""
        if self.revision:
            if not any(self.folder.glob("*.safetensors")):
                say(f"Fetching the weights of {self.name}.")
            hub.fetch_weights(self.name, self.access, self.revision)
        if self.base:
            return _merged_reader(self, self.base)
        return _checkpoint_reader(self) if (self.folder / MANIFEST).exists() else _folder_reader(self)

    def check_files(self) -> None:
        _ = self.read

    def check_files_together(self) -> None:
        """Each rank takes the checksums of its share of a checkpoint."""
        if (self.folder / MANIFEST).exists() and not self.is_known_whole:
            check_whole_together(self.folder)
            self.is_known_whole = True
        together(self.check_files)

    def save_config_and_tokenizer(self, folder: Path, config: Any) -> None:
        config = copy.deepcopy(config)
        config.architectures = [type(self.skeleton).__name__]
        config.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        for source in (*([self.base.folder] if self.base else []), self.folder):
            code = source.glob("*.py") if hasattr(config, "auto_map") else []
            for file in (*source.glob("generation_config.json"), *source.glob("*.model"), *code):
                shutil.copyfile(file, folder / file.name)

    def fingerprint(self) -> str:
        """Tells this model from another at the same path. It samples a few weights, since hashing all takes minutes."""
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

    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        base = _adapter_base(folder, access)
        record["dtype"] = base.record["dtype"]
        return ModelFolder(name, revision, folder, access, base.config, plan, record, base)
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
    for part in (config, *(getattr(config, key) for key in config.sub_configs)):
        if part is not None:
            part.dtype = getattr(torch, record["dtype"])
    return ModelFolder(name, revision, folder, access, config, plan, record)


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


def _folder_reader(model: ModelFolder) -> Reader:
    files = TensorFiles(model.folder)
    if not files.names:
        raise UserError(f"{model.folder} has no weights (*.safetensors). Copy or download the model again, whole.")
    packed = {model.sites[layer].parameter for layer in model.plan.weights if model.plan.packed}
    read_plain = memory_reader(model.skeleton, files, packed)
    extras: dict[str, Reader] = {name: TensorFiles(model.folder / name).read for name in ("quantization", "masks")}
    if model.plan.adapter:
        extras["adapter_model"] = read_adapter(model.folder / "adapter_model", model.sites)[1]
    parameters = {name for name, _ in model.skeleton.named_parameters(remove_duplicate=False)}
    plain_names = model.skeleton.state_dict().keys()

    def read(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        site = model.sites.get(layer) if key == "weight" else None
        name = site.parameter if site else name
        if name not in plain_names:
            return extras[SUBFOLDERS[key]](name)
        tensor = read_plain(name)
        if name in parameters and tensor.is_floating_point():
            tensor = tensor.to(model.config.dtype)
        return tensor.mT if site and site.transposed else tensor

    return read


def _merged_reader(model: ModelFolder, base: ModelFolder) -> Reader:
    adapter, read_factor = read_adapter(model.folder, base.sites)

    def read(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        if key != "weight" or layer not in adapter.layers:
            return base.read(name)
        lora_A, lora_B = read_factor(f"{layer}.lora_A"), read_factor(f"{layer}.lora_B")
        return merged_weight(base.read(name), None, lora_A, lora_B, adapter.scaling)

    base.check_files()
    return read


def _checkpoint_reader(model: ModelFolder) -> Reader:
    if not model.is_known_whole:
        check_whole(model.folder)
    manifest, files = read_json(model.folder / MANIFEST), StateFiles(model.folder)
    saved, aliases, trained = files.names(), manifest["aliases"], set(manifest["trained"])
    plan = plan_from_json(manifest["plan"])
    # An adapter's checkpoint does not repeat the frozen weights: the run's calibrated start, or else its input.
    frozen, where = None, manifest["frozen"] or {}
    if "model" in where:
        frozen = open_model(where["model"], model.access, f"{model.folder}'s base model", where["revision"]).read
    elif where and not (start := model.folder.parent / where["folder"]).is_dir():
        raise UserError(f"{model.folder} holds an adapter, whose frozen weights belong in {start}. Copy that too.")
    elif where:
        frozen = TensorFiles(start).read

    def read(name: str) -> Tensor:
        if frozen and aliases[name] not in saved:
            return as_planned(frozen, plan, model.sites)(aliases[name])
        tensor = files.read(aliases[name])
        return tensor.to(model.config.dtype) if aliases[name] in trained else tensor

    return settled(read, aliases, plan, model.config.dtype)
