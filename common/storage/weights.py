"""A model's tensors by name: from a folder of files, merged with an adapter, or with the codes that they came in."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.architecture import float32_parameters
from ..model.projection import merged_weight
from ..quant.formats import BLOCK, Shape, Spec, round_scale
from ..quant.plan import Plan, Reader
from ..quant.quantizers import dequantize, weight_codes
from ..system.errors import UserError
from ..system.ranks import say
from .adapters import read_adapter, read_foreign_adapter
from .layout import Layout
from .packed_files import Packing, UnpackedFiles
from .stage_files import SUBFOLDERS
from .tensor_files import TensorFiles


class Weights(NamedTuple):
    read: Reader  # what predicts text, by its name in memory
    unchanged: dict[str, Shape]  # all else, such as a vision tower or a prediction block, by its name on disk
    read_unchanged: Reader

    def each_unchanged(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.read_unchanged(name)) for name in self.unchanged)


def weights_in(files: TensorFiles, folder: Path, layout: Layout, plan: Plan) -> Weights:
    """Check the files, and return their weights. `folder` has the scales, masks and adapter that `plan` asks for."""
    if not files.names:
        raise UserError(f"{files.folder} has no weights (*.safetensors). Copy or download the model again, whole.")
    if files.in_fp8:
        fix = "Restore the quantization_config in its config.json, or start from the unquantized model."
        raise UserError(f"{files.in_fp8[0]} in {files.folder} is FP8, and no scales are known for it. {fix}")
    if layout.untie_if_stored_apart(files):
        say(f"{files.folder} has a head of its own, though its config says tied. The head is kept, and untied.")
    coded = [
        info for name, info in layout.layer_infos.items() if name in plan.weights or (plan.tied and info.kind == "head")
    ]
    read_plain, others = layout.reader(files, {info.parameter for info in coded if plan.packed})
    extras: dict[str, Reader] = {name: TensorFiles(folder / name).read for name in ("quantization", "masks")}
    if plan.adapter:
        extras["adapter_model"] = read_adapter(folder / "adapter_model", layout.layer_infos)[1]
    dtypes = {name: layout.config.dtype for name, _ in layout.skeleton.named_parameters(remove_duplicate=False)}
    dtypes |= dict.fromkeys(float32_parameters(layout.skeleton), torch.float32)
    dtypes |= {
        s.parameter: layout.config.dtype
        for n, s in layout.layer_infos.items()
        if s.role == "projection" or plan.changes(n)
    }

    def read(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        info = layout.layer_infos.get(layer) if key == "weight" else None
        name = info.parameter if info else name
        if name not in layout.names:
            return extras[SUBFOLDERS[key]](name)
        tensor = read_plain(name)
        if name in dtypes and tensor.is_floating_point():
            tensor = tensor.to(dtypes[name])
        return tensor.mT if info and info.transposed else tensor

    return Weights(read, {name: files.shapes[name] for name in others}, files.read)


def merged_with_adapter(base: Weights, folder: Path, layout: Layout) -> Weights:
    adapter, read_factor = read_foreign_adapter(folder, layout)

    def read(name: str) -> Tensor:
        layer, _, key = name.rpartition(".")
        if key != "weight" or layer not in adapter.layers:
            return base.read(name)
        lora_A, lora_B = read_factor(f"{layer}.lora_A"), read_factor(f"{layer}.lora_B")
        return merged_weight(base.read(name), None, lora_A, lora_B, adapter.scaling)

    return base._replace(read=read)


def codes_as_published(folder: Path, packing: Packing, layout: Layout) -> Callable[[str, Spec], dict[str, Tensor]]:
    """Give the weight, scales and zero points that keep a layer's codes; nothing if `spec` cannot hold them."""
    parts = ("weight", "scale", "zero_point")
    readers = [layout.reader(UnpackedFiles(folder, packing, torch.float32, part))[0] for part in parts]

    def tensors_of(layer: str, spec: Spec) -> dict[str, Tensor]:
        info = layout.layer_infos[layer]
        weight, *spread = (read(info.parameter).mT if info.transposed else read(info.parameter) for read in readers)
        down, across = (BLOCK, BLOCK) if spec.per == "block" else (1, spec.group_size or info.shape[-1])
        scale, zero_point = (each[..., ::down, ::across] for each in spread)
        scale = scale.where(scale != 0, 1)
        codes = weight_codes(weight, spec, scale, None if spec.symmetric else zero_point)
        if not torch.allclose(dequantize(codes, spec, scale), weight.float(), rtol=1e-5, atol=0):
            return {}
        scale = round_scale(scale.abs(), spec, layout.config.dtype) * scale.sign()
        found = zip(parts, (dequantize(codes, spec, scale), scale, zero_point), strict=True)
        return {f"{layer}.{part}": tensor for part, tensor in found if part != "zero_point" or not spec.symmetric}

    return tensors_of
