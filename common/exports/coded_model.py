"""A stage or a checkpoint as export sees it: codes and scales, under the names that they have on disk."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from ..model.architecture import unique_tensors
from ..quant.formats import Spec
from ..quant.quantizers import dequantize
from ..schemes.engines import LayerSpecs
from ..storage.adapters import adapter_tensors, write_adapter
from ..storage.model_folder import ModelFolder
from ..storage.stage_files import combined_digest, layer_digest, read_codes
from ..storage.tensor_files import to_disk
from ..system.errors import UserError
from ..system.files import read_json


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
        return dequantize(self.codes, self.spec, self.scale) if self.spec else self.codes


Items = Iterator[tuple[str, Tensor | CodedMatrix]]  # by their names on disk


class CodedModel:
    def __init__(self, source: ModelFolder) -> None:
        self.source, self.plan, self.record = source, source.plan, source.record
        self.config, self.tokenizer = source.config, source.tokenizer
        self.dtype, self.kv = source.config.dtype, source.plan.kv
        self.has_adapter, self.is_quantized = source.plan.adapter is not None, source.plan.is_quantized
        self.metrics = read_json(source.folder / "metrics.json") if (source.folder / "metrics.json").exists() else {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.layers: dict[str, LayerSpecs] = {}
        self.memory_names: dict[str, str] = {}
        self._sources: dict[str, str] = {}  # from each tensor on disk to the one in memory that it is a piece of
        self._digests: dict[str, str] = {}
        self._pieces = lru_cache(maxsize=1)(self._read_pieces)  # a layer's experts are asked for one after another

        self._layer_of = {site.parameter: name for name, site in source.sites.items()}
        for name, tensor in unique_tensors(source.skeleton)[0].items():
            for disk_name, piece in to_disk(source.skeleton, {name: tensor.detach()}).items():
                self.shapes[disk_name], self._sources[disk_name] = tuple(piece.shape), name
                if layer := self._layer_of.get(name):
                    site, module = source.sites[layer], disk_name.removesuffix(".weight")
                    shape = tuple((piece.mT if site.transposed else piece).shape)
                    specs = self.plan.weights.get(layer), self.plan.inputs.get(layer)
                    self.layers[module] = LayerSpecs(shape, *specs, site.kind)
                    self.memory_names[module] = layer
        self.schemes = {name: (s.weight, s.input) for name, s in self.layers.items() if s.weight or s.input}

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
        """The layers that an engine would quantize unless told not to, by their names on disk and in memory."""
        sites, modules = self.source.sites, self.source.skeleton.named_modules()
        plain = [name for name in self.layers if name not in self.schemes]
        tied = [name for name in sites if sites[name].kind == "head" and name not in self.memory_names.values()]
        others = {name for name, module in modules if isinstance(module, torch.nn.Linear) and name not in sites}
        weights = {f"{name}.weight" for name in others}
        others |= {key.removesuffix(".weight") for key, name in self._sources.items() if name in weights}
        return plain + tied + sorted(others)

    def on_disk(self, layer: str, weight: Tensor) -> Tensor:
        """GPT-2's Conv1D and some experts keep their weights as [K, N]. Its own inverse."""
        return weight.mT if self.source.sites[self.memory_names[layer]].transposed else weight

    def kv_scales(self) -> list[tuple[str, str, Tensor]]:
        """Each attention module's name with "k" and with "v", and that scale."""
        both = {name: self.source.read(f"{name}.kv_scales").float().split(1) for name in self.kv}
        return [(name, letter, scale) for name in both for letter, scale in zip("kv", both[name], strict=True)]

    def adapter_delta(self, name: str) -> Tensor | None:
        layer = self._layer_of.get(self._sources[name], "")
        if not (self.plan.adapter and self.plan.has_adapter(layer)):
            return None
        lora_A, lora_B = (self.source.read(f"{layer}.lora_{side}").to(self.dtype).float() for side in "AB")
        return self._split(layer, lora_B @ lora_A * self.plan.adapter.scaling)[name]

    def save_adapter(self, folder: Path, base_model: str) -> None:
        assert self.plan.adapter
        source = self.source
        tensors = adapter_tensors(self.plan.adapter, source.sites, lambda name: source.read(name).to(self.dtype))
        note = "It is added to the product of the packed weights in the folder above. Both are the trained model."
        write_adapter(Path(folder), self.plan.adapter, self.source.sites, tensors, base_model, note)

    def save_config_and_tokenizer(self, folder: Path) -> None:
        self.source.save_config_and_tokenizer(Path(folder), self.config)

    def _read_pieces(self, name: str) -> dict[str, Tensor | CodedMatrix]:
        self._pieces.cache_clear()  # before the next tensor is read, and not after
        read, layer = self.source.read, self._layer_of.get(name)
        if layer is None:
            return dict(to_disk(self.source.skeleton, {name: read(name)}))
        site, spec, input_spec = self.source.sites[layer], self.plan.weights.get(layer), self.plan.inputs.get(layer)
        if not (spec or input_spec):
            weight = read(f"{layer}.weight")
            return dict(to_disk(self.source.skeleton, {name: weight.mT if site.transposed else weight}))

        zero_point = global_scale = input_scale = None
        if spec:
            codes, scale, zero_point = read_codes(read, layer, spec, site)
            self._digests[layer] = layer_digest(codes, scale)
            global_scale = read(f"{layer}.global_scale").float() if spec.grid.scale_type == "e4m3" else None
        else:
            codes, scale = read(f"{layer}.weight").float(), torch.ones(*site.shape[:-2], 1, 1)
        if input_spec and input_spec.is_calibrated_input:
            input_scale = read(f"{layer}.input_scale").float()
        pieces = self._split(layer, codes)
        scales, zeros, outer = (self._split_scales(layer, t, len(pieces)) for t in (scale, zero_point, global_scale))
        rest = {key: (scales[key], zeros.get(key), outer.get(key), input_spec, input_scale) for key in pieces}
        return {key: CodedMatrix(spec, piece, *rest[key]) for key, piece in pieces.items()}

    def _split(self, layer: str, tensor: Tensor) -> dict[str, Tensor]:
        """Cut anything of a weight's rank as transformers cuts that weight for the disk, each piece as [N, K]."""
        site = self.source.sites[layer]
        pieces = to_disk(self.source.skeleton, {site.parameter: tensor.mT if site.transposed else tensor})
        # Older releases of transformers squeeze every dimension of size 1 out of an expert.
        pieces = {name: p if p.ndim > 1 else p.reshape(-1, tensor.shape[-1]) for name, p in pieces.items()}
        return {name: piece.mT if site.transposed else piece for name, piece in pieces.items()}

    def _split_scales(self, layer: str, tensor: Tensor | None, pieces: int) -> dict[str, Tensor]:
        if tensor is None:
            return {}
        if tensor.shape[-2] == 1:  # a scale that fused matrices share goes to each of them
            tensor = tensor.expand(*tensor.shape[:-2], max(pieces // tensor.shape[:-2].numel(), 1), -1)
        return self._split(layer, tensor)
