"""--format mlx: mlx-lm's affine layout, where a weight is `scale * field + bias` in groups of 32, 64 or 128."""

import re
import shlex
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..quant.formats import Spec
from ..quant.packing import pack, to_fields, unpack
from ..quant.quantizers import dequantize
from ..schemes.engines import LayerSpecs, name_some
from ..system.errors import UserError
from . import plain
from .advice import lost_rounding, refuse_adapter
from .checked_writing import Parts, add_quantization_config, each_tensor, write_checked
from .coded_model import CodedMatrix, CodedModel

GROUPS = (128, 64, 32)


def _settings(layer: LayerSpecs) -> dict[str, int] | None:
    """Return a layer's group size and bits, or None if MLX cannot hold it. A longer group repeats its scale."""
    spec = layer.weight
    if not spec or spec.grid.mantissa_bits is not None or spec.grid.levels or layer.kind == "conv1d":
        return None
    group = next((size for size in GROUPS if (spec.group_size or layer.shape[-1]) % size == 0), None)
    return {"group_size": group, "bits": spec.grid.bits} if group else None


def check(model: CodedModel) -> list[str]:
    refuse_adapter(model, "mlx")
    layers = {name: layer for name, layer in model.in_matrices.layers.items() if layer.weight}
    if odd := [name for name, layer in layers.items() if not _settings(layer)]:
        problem = f"--format mlx cannot hold {layers[odd[0]].weight} in {name_some(odd)}"
        raise UserError(f"{problem}: it has nn.Linear layers of even integers, in groups that 32 divides. Use INT4_W.")
    experts = [layer for layer in model.layers.values() if layer.kind == "expert"]
    if model.in_matrices.taken_apart or len({str(_settings(layer)) for layer in experts}) > 1:
        fix = "Calibrate with --ignore experts."
        raise UserError(f"--format mlx holds experts that are saved one by one, and all in one format. {fix}")
    return lost_rounding(model, "mlx")


def write(model: CodedModel, folder: Path) -> None:
    model = model.in_matrices
    settings = {name: found for name, layer in model.layers.items() if (found := _settings(layer))}
    if not settings:
        return plain.write(model, folder)

    def encode(layer: str, coded: CodedMatrix) -> Parts:
        if not coded.spec:
            return {"weight": model.on_disk(layer, coded.codes.to(model.dtype))}
        return _affine(coded, coded.spec, settings[layer]["group_size"], model.dtype)

    def decode(layer: str, parts: Parts) -> Tensor:
        group, bits = settings[layer].values()
        fields = unpack(parts["weight"].view(torch.int32), bits, model.layers[layer].shape[-1]).unflatten(
            -1, (-1, group)
        )
        return (fields * parts["scales"].float()[..., None] + parts["biases"].float()[..., None]).flatten(-2)

    write_checked(model, folder, each_tensor(model), encode, decode)
    # mlx-lm has names of its own for experts, so theirs is the format that goes without a name.
    experts = {name: each for name, each in settings.items() if re.search(r"experts\.\d+\.", name)}
    [(usual, _)] = Counter(tuple(each.items()) for each in (experts or settings).values()).most_common(1)
    others = {_module_in_mlx(name): each for name, each in settings.items() if each != dict(usual)}
    quantization: dict[str, Any] = dict(usual) | {"mode": "affine"} | others
    add_quantization_config(folder, quantization, "quantization")


def _module_in_mlx(name: str) -> str:
    return re.sub(r"^model\.language_model\.", "language_model.model.", name)


def _affine(coded: CodedMatrix, spec: Spec, group: int, dtype: torch.dtype) -> Parts:
    rows, columns = coded.codes.shape

    def by_group(tensor: Tensor) -> Tensor:
        return tensor.expand(rows, -1).repeat_interleave(columns // group // tensor.shape[-1], -1)

    scales, zeros = by_group(coded.scale), None if coded.zero_point is None else by_group(coded.zero_point)
    lowest = spec.grid.lowest - (0 if zeros is None or spec.grid.has_offset else zeros)
    biases = dequantize(torch.zeros_like(scales) + lowest, Spec(spec.format, "group", 1), scales, zeros)
    dtype = (
        dtype if spec.symmetric or spec.grid.has_offset else torch.float32
    )  # a zero point's product needs its digits
    fields = to_fields(coded.codes, spec, None if zeros is None else zeros.repeat_interleave(group, -1))
    return {
        "weight": pack(fields, spec.grid.bits).view(torch.uint32),
        "scales": scales.to(dtype),
        "biases": biases.to(dtype),
    }


def commands(model: CodedModel, folder: str) -> list[str]:
    return [shlex.join(["mlx_lm.server", "--model", folder])]
