"""--format mlx: mlx-lm's affine layout, where a weight is `scale * field + bias` in groups of 32, 64 or 128.

That holds integer codes, negative scales, Q4_K and Q5_K exactly. With zero points the scales and biases are float32,
since bfloat16 would round the bias. DeepSeek's `kv_b_proj` is written unpacked, since mlx-lm would round it again.
"""

import re
import shlex
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..quant.formats import Spec
from ..quant.packing import pack, to_fields, unpack
from ..quant.quantizers import dequantize
from ..schemes.engines import LayerSpecs, name_some
from ..system.errors import UserError
from ..system.files import read_json, write_json
from . import plain
from .advice import lost_rounding, refuse_adapter
from .checked_writing import Parts, add_quantization_config, each_tensor, write_checked
from .coded_model import CodedMatrix, CodedModel, Items
from .mlx_config import as_mlx_reads, check_settings, needs_stacked_experts

GROUPS = (128, 64, 32)
_REQUANTIZED = "kv_b_proj"  # mlx-lm would cut this one up and round it again, so it gets the values
_IN_MLX = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


def _settings(layer: LayerSpecs) -> dict[str, int] | None:
    """Return a layer's group size and bits, or None if MLX cannot hold it. A longer group repeats its scale."""
    spec = layer.weight
    if not spec or spec.grid.mantissa_bits is not None or spec.grid.levels or layer.kind == "conv1d":
        return None
    group = next((size for size in GROUPS if (spec.group_size or layer.shape[-1]) % size == 0), None)
    return {"group_size": group, "bits": spec.grid.bits} if group else None


def check(model: CodedModel) -> list[str]:
    refuse_adapter(model, "mlx")
    check_settings(model.config)
    layers = {name: layer for name, layer in model.in_matrices.layers.items() if layer.weight}
    if odd := [name for name, layer in layers.items() if not _settings(layer)]:
        problem = f"--format mlx cannot hold {layers[odd[0]].weight} in {name_some(odd)}"
        why = "it holds only linear layers of integers, whose group size is a multiple of 32"
        raise UserError(f"{problem}: {why}. Use INT4_W.")
    experts = [layer for layer in model.layers.values() if layer.kind == "expert"]
    if model.in_matrices.taken_apart or len({layer.weight for layer in experts}) > 1:
        fix = "Calibrate with --ignore experts."
        raise UserError(f"--format mlx holds experts that are saved one by one, and all in one format. {fix}")
    return lost_rounding(model, "mlx")


def write(model: CodedModel, folder: Path) -> None:
    _write_weights(model.in_matrices, folder)
    write_json(folder / "config.json", as_mlx_reads(read_json(folder / "config.json"), model.config))


def _write_weights(model: CodedModel, folder: Path) -> None:
    settings = {name: found for name, layer in model.layers.items() if (found := _settings(layer))}
    if not settings:
        return plain.write(model, folder)

    settings = {name: each for name, each in settings.items() if not name.endswith(_REQUANTIZED)}
    first_expert = {_stack_of(name): name for name in reversed(settings)} | {name: name for name in settings}

    def encode(layer: str, coded: CodedMatrix) -> Parts:
        assert coded.spec
        parts = _affine(coded, coded.spec, settings[first_expert[layer]]["group_size"], model.dtype)
        rows = model.layers[first_expert[layer]].shape[0]
        return parts if layer in settings else {word: part.unflatten(0, (-1, rows)) for word, part in parts.items()}

    def decode(layer: str, parts: Parts) -> Tensor:
        group, bits = settings[first_expert[layer]].values()
        width = model.layers[first_expert[layer]].shape[-1]
        fields = unpack(parts["weight"].view(torch.int32), bits, width).unflatten(-1, (-1, group))
        return (fields * parts["scales"].float()[..., None] + parts["biases"].float()[..., None]).flatten(-2)

    items = ((name, _packed_or_plain(model, name, item)) for name, item in each_tensor(model))
    items_to_write = _with_experts_stacked(model, items) if needs_stacked_experts(model.config) else items
    write_checked(model, folder, items_to_write, encode, decode)
    # mlx-lm has names of its own for experts, so theirs is the format that goes without a name.
    experts = {name: each for name, each in settings.items() if re.search(r"experts\.\d+\.", name)}
    [(usual, _)] = Counter(tuple(each.items()) for each in (experts or settings).values()).most_common(1)
    others = {_module_in_mlx(name): each for name, each in settings.items() if each != dict(usual)}
    quantization: dict[str, Any] = dict(usual) | {"mode": "affine"} | others
    add_quantization_config(folder, quantization, "quantization")


def _packed_or_plain(model: CodedModel, name: str, item: Tensor | CodedMatrix) -> Tensor | CodedMatrix:
    layer = name.removesuffix(".weight")
    if isinstance(item, CodedMatrix) and (not item.spec or layer.endswith(_REQUANTIZED)):
        return model.on_disk(layer, item.values().to(model.dtype))
    return item


def _stack_of(layer: str) -> str:
    """Return mlx-lm's name for all the experts' matrices of one kind."""
    expert = re.fullmatch(r"(.*)\.experts\.\d+\.(\w+)", layer)
    return f"{expert[1]}.switch_mlp.{_IN_MLX.get(expert[2], expert[2])}" if expert else layer


def _with_experts_stacked(model: CodedModel, items: Items) -> Items:
    """Yield the model's tensors, with the quantized experts of a block as one matrix of all their rows."""
    counts = Counter(map(_stack_of, model.schemes))
    waiting: dict[str, dict[str, CodedMatrix]] = defaultdict(dict)
    for name, item in items:
        layer = name.removesuffix(".weight")
        if (stack := _stack_of(layer)) == layer or isinstance(item, Tensor):
            yield name, item
            continue
        waiting[stack][layer] = item
        if len(waiting[stack]) == counts[stack]:
            experts = [each for _, each in sorted(waiting.pop(stack).items(), key=lambda pair: (len(pair[0]), pair[0]))]
            yield f"{stack}.weight", _joined(experts)


def _joined(matrices: list[CodedMatrix]) -> CodedMatrix:
    def rows_of(field: str) -> Any:
        parts = [getattr(each, field) for each in matrices]
        return None if parts[0] is None else torch.cat([part.expand(len(matrices[0].codes), -1) for part in parts])

    spec = matrices[0].spec
    assert spec
    spec = replace(spec, per="channel") if spec.per == "tensor" else spec
    return CodedMatrix(spec, rows_of("codes"), rows_of("scale"), rows_of("zero_point"), None, None, None)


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
