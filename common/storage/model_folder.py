"""A model on disk: a transformers model, a peft adapter, a finished stage or a checkpoint, all opened the same way."""

import copy
import statistics
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..model.language_model import LanguageModel
from ..model.sharding import LoadOptions, load_sharded
from ..quant.plan import LayerInfo, Plan, Reader
from ..system.errors import UserError
from ..system.files import read_json
from ..system.ranks import say, together
from . import hub, migration
from .checkpoint_files import (
    MANIFEST,
    STATE,
    check_whole,
    check_whole_together,
    list_checkpoints,
    read_manifest,
    read_state,
)
from .descriptions import LICENCE, copy_descriptions, describing_files, other_files
from .hub import Access
from .identity import Identity, changes, identity_of
from .layout import Layout
from .packed_files import Packing, UnpackedFiles, dynamic_activations, read_packing
from .stage_files import PLAN, as_planned, folded, plan_from_json
from .tensor_files import INDEX, TensorFiles, weight_files
from .weights import Weights, merged_with_adapter, weights_in

_EXPORTED_ADAPTER = "adapter_model"  # beside the packed weights of a QLoRA export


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
    def layer_infos(self) -> dict[str, LayerInfo]:
        return self.layout.layer_infos

    @cached_property
    def projections(self) -> dict[str, LayerInfo]:
        return {name: info for name, info in self.layer_infos.items() if info.role == "projection"}

    @property
    def vocab_size(self) -> int:
        """The number of tokens that have an embedding. The tokenizer may have fewer, or more."""
        return self.config.get_text_config().vocab_size

    @property
    def width(self) -> int:
        """The hidden size, which is the number of inputs that most projections have."""
        return statistics.mode(info.shape[-1] for info in self.projections.values())

    @cached_property
    def tokenizer(self) -> Any:
        if self.base and not (self.folder / "tokenizer_config.json").exists():
            return self.base.tokenizer
        return hub.read_tokenizer(self.folder, self.access)

    @cached_property
    def weights(self) -> Weights:
        """The weights. The first use fetches them if they are on the hub, and checks the files."""
        if self.revision:
            if not any(self.folder.glob("*.safetensors")):
                say(f"Fetching the weights of {self.name}.")
            hub.fetch_weights(self.name, self.folder, self.access)
        if self.base:
            return merged_with_adapter(self.base.weights, self.folder, self.layout)
        if (self.folder / MANIFEST).exists():
            return _checkpoint_weights(self)
        if not self.packing:
            return weights_in(TensorFiles(self.weights_folder), self.folder, self.layout, self.plan)
        unpacked = weights_in(
            UnpackedFiles(self.folder, self.packing, self.config.dtype), self.folder, self.layout, self.plan
        )
        return (
            merged_with_adapter(unpacked, self.folder / _EXPORTED_ADAPTER, self.layout)
            if self.is_qlora_export
            else unpacked
        )

    @property
    def weights_folder(self) -> Path:
        return self.folder / self.record.get("weights", ".")

    @property
    def is_qlora_export(self) -> bool:
        return bool(self.packing) and (self.folder / _EXPORTED_ADAPTER).is_dir()

    @property
    def read(self) -> Reader:
        return self.weights.read

    def check_files(self) -> None:
        _ = self.weights

    def check_files_together(self) -> None:
        """Check the files on all ranks. Each takes the checksums of its share of a checkpoint."""
        if (self.folder / MANIFEST).exists() and not self.is_known_whole:
            check_whole_together(self.folder)
            self.is_known_whole = True
        together(self.check_files)

    @cached_property
    def descriptions(self) -> dict[str, Path]:
        folders = [model.folder for model in (self.base, self) if model]
        return describing_files(folders, self.tokenizer.vocab_files_names.values())

    def described(self, file: str) -> dict[str, Any]:
        return read_json(path) if (path := self.descriptions.get(file)) else {}

    @cached_property
    def stop_tokens(self) -> list[int]:
        """The tokens that end a reply: the tokenizer's, the generation config's, the config's, and the template's."""
        named = [self.tokenizer.eos_token_id, self.described("generation_config.json").get("eos_token_id")]
        named += [getattr(config, "eos_token_id", None) for config in (self.config, self.config.get_text_config())]
        named.append(_end_of_turn(self.tokenizer))
        ids = [index for each in named for index in (each if isinstance(each, list) else [each])]
        return [index for index in dict.fromkeys(ids) if isinstance(index, int) and 0 <= index < len(self.tokenizer)]

    def save_config_and_tokenizer(self, folder: Path, config: Any) -> None:
        copy_descriptions(self.descriptions, folder, config, type(self.layout.published).__name__)

    def files_left_out(self) -> list[str]:
        found = [path.name for model in (self.base, self) if model for path in model.folder.iterdir()]
        on_the_hub = hub.files_on_the_hub(self.name, self.revision) if self.revision else []
        return other_files(found + on_the_hub, self.descriptions)

    def load_frozen(self, options: LoadOptions) -> LanguageModel:
        """Load the model into shards, to teach or to be compared with. Every rank must call this."""
        self.check_files_together()
        return load_sharded(hub.empty_model(self.config, self.access), self.plan, self.read, options)

    def load_as_served(self, options: LoadOptions) -> LanguageModel:
        """Do what `load_frozen` does, and also quantize the activations where a packed model's config asks for that."""
        self.check_files_together()
        return load_sharded(hub.empty_model(self.config, self.access), self.plan_as_served(), self.read, options)

    def plan_as_served(self) -> Plan:
        if not self.packing:
            return self.plan
        if not (spec := dynamic_activations(self.folder, self.packing)):
            return self.plan
        packed = UnpackedFiles(self.folder, self.packing, self.config.dtype).parts.keys()
        inputs = {}
        for name, info in self.projections.items():
            if packed & self.layout.to_disk(info.parameter, self.layout.tensors[info.parameter].detach()).keys():
                inputs[name] = spec
        return replace(self.plan, inputs=inputs)

    def untied_by(self, plan: Plan) -> str | None:
        """Name the head or the embedding, if `plan` changes it and the two were one matrix."""
        ends = [name for name, info in self.layer_infos.items() if info.kind in ("head", "embedding")]
        return next(filter(plan.changes, ends), None) if self.layout.is_tied and not plan.tied else None

    def config_under(self, plan: Plan) -> Any:
        config = copy.deepcopy(self.config)
        if self.untied_by(plan):
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
        return config

    def already_on_their_grid(self, plan: Plan) -> list[str]:
        """Return the layers to which `plan` gives a format that this model was published in."""
        published = self.packing.specs if self.packing and not self.is_qlora_export else set()
        return [name for name, spec in plan.weights.items() if spec in published]

    @cached_property
    def identity(self) -> Identity:
        """Hashes of all that decides the model's output: its weights, its settings and its tokenizer."""
        self.check_files()  # a checkpoint's manifest then stands for its tensors
        folders = [self.weights_folder, *(self.folder / name for name in ("quantization", "masks", "adapter_model"))]
        paths = [path for folder in folders for path in weight_files(folder)]
        paths += [
            self.folder / name for name in (MANIFEST, PLAN, "adapter_config.json", "adapter_model/adapter_config.json")
        ]
        files = {path.relative_to(self.folder).as_posix(): path for path in paths if path.exists()}
        files |= {name: path for name, path in self.descriptions.items() if not LICENCE.fullmatch(name)}
        of_base = {f"base model's {name}": digest for name, digest in self.base.identity.items()} if self.base else {}
        return of_base | identity_of(files, self.access.cache_dir)

    def changes_since(self, recorded: Identity) -> str:
        self.check_files()
        return changes(recorded, migration.identity_as_recorded(recorded, self.folder, self) or self.identity)


def _end_of_turn(tokenizer: Any) -> int | None:
    """Return the special token after an answer. A base model often has a template, and a config that omits this."""
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "the answer"}]
    with suppress(Exception):  # there may be no template, and it can raise anything
        _, after = tokenizer.apply_chat_template(turns, tokenize=False).split("the answer")
        token = tokenizer.encode(after.strip(), add_special_tokens=False)[0]
        return token if tokenizer.added_tokens_decoder[token].special else None
    return None


def identity_of_start(folder: Path, cache_dir: str | None) -> Identity:
    return identity_of({path.name: path for path in weight_files(folder)}, cache_dir)


def open_model(
    name: str, access: Access, flag: str = "--model_name_or_path", revision: str | None = None
) -> ModelFolder:
    """Open a model, an adapter, a stage or a checkpoint, without reading its weights.

    The config's dtype is set to the chain's: the one that a stage recorded, or else the one that --bf16 asks for.
    """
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
        manifest = read_manifest(folder)
        plan, record = plan_from_json(manifest["plan"]), manifest["record"]
        if manifest["has_custom_codes"]:
            problem = f"{flag} {name} was trained with a script's own rounding, and only that script knows its codes."
            raise UserError(f"{problem} Let the run finish, and give its stage.")
        plan = plan if plan.packed else replace(plan, adapter=None)  # it is merged as it is read
    elif (folder / "nanoqat.json").exists():
        record = migration.read_record(folder / "nanoqat.json")
        plan = plan_from_json(read_json(folder / PLAN))
    elif (folder / "run.json").exists() and "unresolved" in read_json(folder / "run.json"):
        newest = [f", or give a checkpoint such as {path}" for path in list_checkpoints(folder).values()][-1:]
        raise UserError(f"{flag} {name} is an unfinished run. Run its command again to finish it{''.join(newest)}.")
    access = replace(access, bf16=record["dtype"] == "bfloat16")  # its original and its teacher are opened with this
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
    """Return whether the folder is an adapter, and not a whole model.

    Some tools leave the base model's config.json beside an adapter, and some an adapter beside merged weights.
    """
    has_adapter, has_config = ((folder / file).exists() for file in ("adapter_config.json", "config.json"))
    if not (has_adapter and has_config):
        return has_adapter
    if revision and not (folder / INDEX).exists():
        hub.fetch_weights(name, folder, access)
    if not any(any(folder.glob(pattern)) for pattern in ("model*.safetensors*", "pytorch_model*")):
        return True
    raise UserError(
        f"{folder} holds whole weights and an adapter_config.json, and nothing says whether the adapter is merged. If "
        "it is, remove the adapter's files. If not, move them to a folder of their own, and give that."
    )


def open_original(model: ModelFolder, moved_to: str | None) -> ModelFolder:
    """Open the model that the chain started from."""
    name, revision, access = model.record["original_model"], model.record["revision"], model.access
    if moved_to:
        original = open_model(moved_to, access, "--original_model")
        if original.layer_infos.keys() != model.layer_infos.keys() or any(
            s != model.layer_infos[n] for n, s in original.layer_infos.items()
        ):
            raise UserError(f"--original_model {moved_to} has other layers than {model.name}. Give its original.")
        return original
    if not model.record["stages"]:
        return model
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise UserError(f"The chain's first model is no longer at {name}. Say where it is with --original_model.")
    return open_model(name, access, "The chain's first model", revision)


def open_teacher(
    name: str, revision: str | None, student: ModelFolder, original: ModelFolder, by_blocks: bool
) -> ModelFolder:
    """Open --teacher_model, and check that it suits the student. `by_blocks` says that their blocks are compared."""
    teacher = original if name == "self" else open_model(name, student.access, "--teacher_model", revision)
    ours, theirs = student.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if ours != theirs:
        token, _ = min(set(ours.items()) ^ set(theirs.items()), key=lambda item: item[::-1])
        raise UserError(
            f"--teacher_model {teacher.name} has another tokenizer than {student.name} ({token!r} is id "
            f"{theirs.get(token)} there and {ours.get(token)} here). Choose a teacher with the same tokenizer."
        )
    if by_blocks and student.projections != teacher.projections:
        problem = f"--block_loss_weight compares blocks one by one, and those of {teacher.name} differ"
        raise UserError(f"{problem} from the student's in number or width. Set it to 0, or use --teacher_model self.")
    return original if teacher.name == original.name else teacher


def _adapter_base(folder: Path, access: Access) -> ModelFolder:
    if any((folder.parent / marker).exists() for marker in ("nanoqat.json", "export.json", MANIFEST)):
        fix = f"Give {folder.parent} instead."
        raise UserError(f"{folder} needs the weights and scales that it was trained with. {fix}")
    settings = read_json(folder / "adapter_config.json")
    if not settings.get("base_model_name_or_path"):
        raise UserError(f"{folder / 'adapter_config.json'} has no base_model_name_or_path. Fill it in.")
    base = open_model(settings["base_model_name_or_path"], access, f"{folder}'s base model", settings.get("revision"))
    if base.plan.packed:
        fix = f"Give {base.name} instead."
        raise UserError(f"{folder} applies to packed weights, which it cannot be merged into. {fix}")
    return replace(base, plan=Plan(), record=base.record | {"weights": "."})  # what peft loaded of a stage


def _checkpoint_weights(model: ModelFolder) -> Weights:
    if not model.is_known_whole:
        check_whole(model.folder)
    manifest, state = read_manifest(model.folder), read_state(model.folder)
    saved, aliases, trained = state.names("model."), manifest["aliases"], set(manifest["trained"])
    plan, dtype = plan_from_json(manifest["plan"]), model.config.dtype
    frozen = manifest["frozen"] and _frozen_weights(model, manifest["frozen"])

    def read(name: str) -> Tensor:
        if name not in aliases and name.removesuffix(".weight") in aliases:  # bare experts that the run left alone
            return read(name.removesuffix(".weight")).mT
        if frozen and aliases[name] not in saved:
            return as_planned(frozen.read, plan, model.layer_infos)(aliases[name])
        tensor = state.read(f"model.{aliases[name]}")
        return tensor.to(dtype) if aliases[name] in trained else tensor

    read_folded, beside = folded(read, aliases, plan, dtype), TensorFiles(model.folder / STATE)
    if frozen and "model" in manifest["frozen"]:
        return frozen._replace(read=read_folded)
    shapes, read_beside = migration.towers_among_the_trained(manifest, model.layout, read) or (
        beside.shapes,
        beside.read,
    )
    return Weights(read_folded, shapes, read_beside)


def _frozen_weights(checkpoint: ModelFolder, where: dict[str, Any]) -> Weights:
    """Open what an adapter's checkpoint does not repeat: the run's calibrated start, or else its input."""
    recorded = where["identity"]
    if "model" in where:
        base = open_model(where["model"], checkpoint.access, f"{checkpoint.folder}'s base model", where["revision"])
        place, weights, changed = base.folder, base.weights, base.changes_since(recorded)
    elif not (place := checkpoint.folder.parent / where["folder"]).is_dir():
        raise UserError(f"{checkpoint.folder} holds an adapter, whose frozen weights belong in {place}. Copy that too.")
    else:
        read = TensorFiles(place).read
        found = migration.identity_as_recorded(recorded, place) or identity_of_start(place, checkpoint.access.cache_dir)
        weights, changed = Weights(read, {}, read), changes(recorded, found)
    if changed:
        problem = f"{checkpoint.folder} holds an adapter, and the files in {place} are not those that it was trained on"
        raise UserError(f"{problem} ({changed}). Put those back, or use the finished stage.")
    return weights
