"""A stage or a checkpoint as export sees it: codes and scales, under the names that they have on disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..quant.formats import Spec
from ..quant.plan import Plan
from ..quant.quantizers import dequantize
from ..schemes.engines import LayerSpecs
from ..storage.adapters import adapter_tensors, published_as, write_adapter
from ..storage.model_folder import ModelFolder
from ..storage.stage_files import combined_digest, layer_digest, read_codes
from ..system.errors import UserError
from ..system.files import read_json, write_json


@dataclass
class CodedMatrix:
    """One matrix [N, K]. If only its input is quantized, `spec` is None and `codes` is the plain weight."""

    spec: Spec | None
    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    global_scale: Tensor | None
    input_spec: Spec | None
    input_scale: Tensor | None

    def values(self) -> Tensor:
        return dequantize(self.codes, self.spec, self.scale, self.zero_point) if self.spec else self.codes


Items = Iterator[tuple[str, Tensor | CodedMatrix]]  # by their names on disk


ToCome = tuple[Plan, dict[str, tuple[int, ...]]]  # its plan, and the shapes of what passes through


class CodedModel:
    def __init__(self, source: ModelFolder, to_come: ToCome | None = None, packs: bool = False) -> None:
        """List the tensors as they will be on disk. No weight is read yet.

        With `to_come`, this stands for a stage that has yet to be made from `source`, and serves only for a format's
        check.
        """
        self.source = source
        self.record = source.record
        self._to_come = to_come
        self.plan, self.unchanged = to_come or (source.plan, source.weights.unchanged)
        self.config = source.config
        self.tokenizer = source.tokenizer
        self.layout = source.layout
        self.dtype = source.config.dtype
        self.kv = self.plan.kv
        self.is_quantized = self.plan.is_quantized
        self.has_adapter = self.plan.packed and self.plan.adapter is not None  # any other is merged
        self.metrics = read_json(source.folder / "metrics.json") if "codes_sha256" in self.record else {}
        # The name of a local folder may be private.
        self.public_name = Path(self.record["original_model"]).name if self.record["revision"] else "model"
        self.checksum = 0  # of what was written, where a format needs a name for that
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.layers: dict[str, LayerSpecs] = {}
        self.memory_names: dict[str, str] = {}
        self._sources: dict[str, str] = {}  # from each tensor on disk to the one in memory that it is a piece of
        self._digests: dict[str, str] = {}
        self._pieces = lru_cache(maxsize=1)(self._read_pieces)  # a layer's experts are asked for one after another
        self._layer_of = {info.parameter: name for name, info in source.layer_infos.items()}
        self.taken_apart = self.fused_experts() if packs else {}
        self._under_own_name = self._rearranged() if packs else set()
        self._as_values = set() if packs else self._rearranged()

        for name, tensor in self.layout.tensors.items():
            for disk_name, piece in self._to_disk(name, tensor.detach()).items():
                self.shapes[disk_name] = tuple(piece.shape)
                self._sources[disk_name] = name
                if layer := self._layer_of.get(name):
                    module = disk_name.removesuffix(".weight")
                    self.memory_names[module] = layer
                    shape = tuple(self.on_disk(module, piece).shape)
                    kind = source.layer_infos[layer].kind
                    self.layers[module] = LayerSpecs(
                        shape, self.plan.weights.get(layer), self.plan.inputs.get(layer), kind
                    )
        self.schemes = {name: (s.weight, s.input) for name, s in self.layers.items() if s.weight or s.input}

    def _is_cut_by_rows(self, layer: str) -> bool:
        """Return whether a layer's pieces on disk are whole rows, so that codes and scales can be cut the same way."""
        info = self.source.layer_infos[layer]
        whole = self.layout.skeleton.get_parameter(info.parameter).detach()
        pieces = self.layout.to_disk(info.parameter, whole).values()
        if len(pieces) > 1:
            return all(piece.shape[1:] == whole.shape[-1:] for piece in pieces)
        # Some conversions transpose only what has another shape than the weight, as its scales do.
        return all(next(iter(self.layout.to_disk(info.parameter, t).values())) is t for t in (whole, whole[..., :1]))

    def _rearranged(self) -> set[str]:
        """Return the quantized layers that lie on disk transposed or reshaped."""
        return {layer for layer in self.plan.weights | self.plan.inputs if not self._is_cut_by_rows(layer)}

    def fused_experts(self) -> dict[str, str]:
        """Map each module of quantized experts that transformers does not save one by one to its name on disk."""
        found = {}
        for layer, info in self.source.layer_infos.items():
            if info.kind == "expert" and (layer in self.plan.weights or layer in self.plan.inputs):
                name, *others = self.layout.to_disk(layer, self.layout.tensors[layer].detach())
                if len(others) + 1 < info.shape[0] or not self._is_cut_by_rows(layer):
                    name = name if name.rpartition(".")[0].endswith("experts") else self.layout.published_name(layer)
                    found[layer.rpartition(".")[0]] = name.rpartition(".")[0]
        return found

    @cached_property
    def in_matrices(self) -> "CodedModel":
        """The same model with each matrix and expert apart and by rows, for the formats that pack them so."""
        return CodedModel(self.source, self._to_come, packs=True) if self.fused_experts() or self._as_values else self

    def is_interleaved(self, experts: str) -> bool:
        return not getattr(self.source.skeleton.get_submodule(experts), "is_concatenated", True)

    def _to_disk(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        experts, _, key = name.rpartition(".")
        projection, info = key.removesuffix("_bias"), self.source.layer_infos.get(name)
        if experts not in self.taken_apart or f"{experts}.{projection}" not in self.source.layer_infos:
            is_own = self._layer_of.get(name) in self._under_own_name  # which transformers loads as well
            return {self.layout.published_name(name): tensor} if is_own else self.layout.to_disk(name, tensor)
        parts = {projection: tensor.mT if info and info.transposed else tensor}
        if (both := parts.pop("gate_up_proj", None)) is not None:
            halves = (both[:, ::2], both[:, 1::2]) if self.is_interleaved(experts) else both.chunk(2, dim=1)
            parts = dict(zip(("gate_proj", "up_proj"), halves, strict=True))
        prefix, ending = self.taken_apart[experts], "weight" if info else "bias"
        return {f"{prefix}.{n}.{part}.{ending}": each for part in parts for n, each in enumerate(parts[part])}

    def _is_transposed_on_disk(self, layer: str) -> bool:
        return self.source.layer_infos[layer].transposed and layer.rpartition(".")[0] not in self.taken_apart

    def read(self, name: str) -> Tensor | CodedMatrix:
        return self._pieces(self._sources[name])[name]

    def items(self) -> Items:
        for name in self.shapes:
            yield name, self.read(name)
        recorded = self.record.get("codes_sha256")
        if recorded and recorded != combined_digest(self._digests):
            problem = f"The codes in {self.source.name} are not those that the stage recorded in nanoqat.json"
            raise UserError(f"{problem}: its weights or scales were changed or damaged. Copy it again, whole.")

    def left_alone(self) -> list[str]:
        """Return the layers that an engine would quantize unless told not to, by their names on disk and in memory."""
        layout, coded = self.layout, {self.layout.published_name(name) for name in self.memory_names.values()}
        linear = {n: module for n, module in layout.published.named_modules() if isinstance(module, torch.nn.Linear)}
        others = {name for name in linear if name not in coded}
        on_disk = [key for name in others for key in layout.published_to_disk(f"{name}.weight", linear[name].weight)]
        on_disk += [name for name, shape in self.unchanged.items() if len(shape) > 1 and name.endswith(".weight")]
        on_disk += [name.rpartition(".")[0] for name in self.unchanged if name.endswith("experts.down_proj")]
        others |= {name.removesuffix(".weight") for name in on_disk}
        return [name for name in self.layers if name not in self.schemes] + sorted(others)

    def on_disk(self, layer: str, weight: Tensor) -> Tensor:
        """Transpose a weight that is kept as [K, N], as in GPT-2's Conv1D and some experts.

        Doing it twice undoes it.
        """
        return weight.mT if self._is_transposed_on_disk(self.memory_names[layer]) else weight

    def kv_scales(self) -> list[tuple[str, str, Tensor]]:
        """Return (the attention module's name on disk, "k" or "v", the scale) for each KV cache scale."""
        found = []
        for name in self.kv:
            [(key, both)] = self.layout.to_disk(f"{name}.scales", self.source.read(f"{name}.kv_scales").float()).items()
            found += [(key.removesuffix(".scales"), *each) for each in zip("kv", both.split(1), strict=True)]
        return found

    def adapter_delta(self, name: str) -> Tensor | None:
        layer = self._layer_of.get(self._sources[name], "")
        if not (self.plan.adapter and self.plan.has_adapter(layer)):
            return None
        lora_A, lora_B = (self.source.read(f"{layer}.lora_{side}").to(self.dtype).float() for side in "AB")
        return self._split(layer, lora_B @ lora_A * self.plan.adapter.scaling)[name]

    def save_adapter(self, folder: Path, base_model: str | None = None) -> None:
        """Write it for peft. A local path as its `base_model` is left out of an export."""
        assert self.plan.adapter
        adapter, layer_infos, ours = published_as(self.plan.adapter, self.layout)

        def read(name: str) -> Tensor:
            layer, _, key = name.rpartition(".")
            return self.source.read(f"{ours[layer]}.{key}").to(self.dtype)

        note = "It is added to the product of the packed weights in the folder above. Both are the trained model."
        write_adapter(Path(folder), adapter, layer_infos, adapter_tensors(adapter, layer_infos, read), base_model, note)

    @property
    def chat_template(self) -> Any:
        """The tokenizer's template or its named ones, or else the processor's."""
        return self.tokenizer.chat_template or self.source.described("chat_template.json").get("chat_template")

    def sampling(self) -> dict[str, float]:
        """Return how transformers would sample, by llama.cpp's names. Engines have other defaults, so all are given."""
        given = {
            key: value for key, value in self.source.described("generation_config.json").items() if value is not None
        }
        defaults = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
        settings = {name: given.get(name, default) for name, default in defaults.items()}
        settings["temperature"] *= bool(given.get("do_sample"))
        return settings | {"repeat_penalty": given.get("repetition_penalty", 1.0)}

    def save_config_and_tokenizer(self, folder: Path) -> None:
        """Copy them. Engines stop only at the generation config's tokens, so that gets all the stop tokens."""
        self.source.save_config_and_tokenizer(Path(folder), self.config)
        text = self.config.get_text_config()
        of_config = {key: getattr(text, key, None) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        settings = self.source.described("generation_config.json") or of_config
        named = settings.get("eos_token_id")
        if set(self.source.stop_tokens) - set(named if isinstance(named, list) else [named]):
            write_json(Path(folder, "generation_config.json"), settings | {"eos_token_id": self.source.stop_tokens})

    def _read_pieces(self, name: str) -> dict[str, Tensor | CodedMatrix]:
        self._pieces.cache_clear()  # before the next tensor is read, and not after
        read, layer = self.source.read, self._layer_of.get(name)
        if layer is None:
            return dict(self._to_disk(name, read(name)))
        info = self.source.layer_infos[layer]
        spec = self.plan.weights.get(layer)
        input_spec = self.plan.inputs.get(layer)
        if not (spec or input_spec):
            weight = read(f"{layer}.weight")
            return dict(self._to_disk(name, weight.mT if info.transposed else weight))

        zero_point = global_scale = input_scale = None
        if spec:
            codes, scale, zero_point = read_codes(read, layer, spec, info)
            self._digests[layer] = layer_digest(codes, scale, zero_point if spec.grid.has_offset else None)
            global_scale = read(f"{layer}.global_scale").float() if spec.grid.scale_type == "e4m3" else None
        else:
            codes, scale = read(f"{layer}.weight").float(), torch.ones(*info.shape[:-2], 1, 1)
        if layer in self._as_values:
            values = (dequantize(codes, spec, scale, zero_point) if spec else codes).to(self.dtype)
            return dict(self._to_disk(name, values.mT if info.transposed else values))
        if input_spec and input_spec.has_static_scale:
            input_scale = read(f"{layer}.input_scale").float()
        pieces = self._split(layer, codes)
        scales, zeros, outer = (self._split_scales(layer, t, len(pieces)) for t in (scale, zero_point, global_scale))
        rest = {key: (scales[key], zeros.get(key), outer.get(key), input_spec, input_scale) for key in pieces}
        return {key: CodedMatrix(spec, piece, *rest[key]) for key, piece in pieces.items()}

    def _split(self, layer: str, tensor: Tensor) -> dict[str, Tensor]:
        """Cut anything of a weight's rank as transformers cuts that weight for the disk, each piece as [N, K]."""
        info = self.source.layer_infos[layer]
        pieces = self._to_disk(info.parameter, tensor.mT if info.transposed else tensor)
        # Older releases of transformers squeeze every dimension of size 1 out of an expert.
        pieces = {name: p if p.ndim > 1 else p.reshape(-1, tensor.shape[-1]) for name, p in pieces.items()}
        return {name: piece.mT if self._is_transposed_on_disk(layer) else piece for name, piece in pieces.items()}

    def _split_scales(self, layer: str, tensor: Tensor | None, pieces: int) -> dict[str, Tensor]:
        if tensor is None:
            return {}
        if tensor.shape[-2] == 1:  # a scale that fused matrices share goes to each of them
            tensor = tensor.expand(*tensor.shape[:-2], max(pieces // tensor.shape[:-2].numel(), 1), -1)
        return self._split(layer, tensor)
