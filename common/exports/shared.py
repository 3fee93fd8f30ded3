"""What the formats have in common: checked writing, codes as bytes, and what each must refuse or warn about."""

import json
import math
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import engines, process
from ..errors import UserError
from ..folders import write_json
from ..formats import Spec
from ..packing import pack, to_fields
from ..served import Coded, Served
from ..tensor_files import TensorFiles, write_tensors

Parts = dict[str, Tensor]  # the tensors that store one layer, by the last word of their names


def each_tensor(served: Served) -> Iterator[tuple[str, Tensor | Coded]]:
    with process.progress_bar("Exporting", len(served.shapes)) as bar:
        for item in served.items():
            process.stop_alone_if_requested()
            yield item
            del item  # or two tensors would be alive while the next is read
            bar.update()


def with_kv_scales(served: Served, store: Callable[[str, str, Tensor], Any]) -> Iterator[tuple[str, Tensor | Coded]]:
    """Every tensor, and then the name and tensor that `store` makes of an attention module, "k" or "v", and a scale."""
    yield from each_tensor(served)
    for name in served.kv:
        for letter, scale in zip("kv", served.kv_scales(name), strict=True):
            yield store(name, letter, scale)


def checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)


def value_checksum(values: Tensor) -> int:
    return checksum(values.float() + 0.0)  # -0.0 + 0.0 is 0.0, and formats differ in which zero they keep


def require_match(name: str, matches: bool) -> None:
    if not matches:
        raise UserError(f"{name} reads back differently from the stage's, so nothing was exported. Check the disk.")


def write_checked(
    served: Served,
    folder: Path,
    items: Iterator[tuple[str, Tensor | Coded]],
    encode: Callable[[str, Coded], Parts] | None = None,
    decode: Callable[[str, Parts], Tensor] | None = None,
) -> None:
    """Write a transformers folder. `decode` must turn what `encode` stored back into code x scale, exactly."""
    stored: dict[str, int] = {}
    layers: dict[str, tuple[list[str], int]] = {}

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for name, item in items:
            if isinstance(item, Coded):
                assert encode
                layer = name.removesuffix(".weight")
                parts = encode(layer, item)
                if item.spec:
                    layers[layer] = list(parts), value_checksum(item.values())
                named = {f"{layer}.{word}": part.contiguous() for word, part in parts.items()}
            else:
                named = {name: item.contiguous()}
            stored.update({key: checksum(tensor) for key, tensor in named.items()})
            yield from named.items()
            del item, named

    served.save_config_and_tokenizer(folder)
    write_tensors(folder, tensors(), expected_bytes(served, packed=encode is not None))
    files = TensorFiles(folder)
    for name, expected in stored.items():
        require_match(name, checksum(files.read(name)) == expected)
    for layer, (words, expected) in layers.items():
        assert decode
        process.stop_alone_if_requested()
        values = decode(layer, {word: files.read(f"{layer}.{word}") for word in words})
        require_match(layer, value_checksum(values) == expected)


def expected_bytes(served: Served, packed: bool) -> int:
    specs = {f"{name}.weight": layer.weight for name, layer in served.layers.items() if packed}
    bits = {name: spec.bits_per_weight(served.shapes[name]) for name, spec in specs.items() if spec}
    plain = 8 * served.dtype.itemsize
    return int(sum(math.prod(shape) * bits.get(name, plain) for name, shape in served.shapes.items())) // 8


def add_quantization_config(folder: Path, value: dict[str, Any]) -> None:
    path = folder / "config.json"
    write_json(path, json.loads(path.read_text()) | {"quantization_config": value})


def on_disk(served: Served, layer: str, weight: Tensor) -> Tensor:
    """GPT-2's Conv1D and some experts keep their weights as [K, N]. Its own inverse."""
    return weight.mT if served.stored.sites[served.memory_names[layer]].transposed else weight


def float_codes(coded: Coded, spec: Spec) -> Tensor:
    """FP8 codes as torch's type; FP4 codes two to a byte, the even column in the low half."""
    fields = to_fields(coded.codes, spec)
    return fields.view(torch.float8_e4m3fn) if spec.grid.bits == 8 else pack(fields, 4).view(torch.uint8)


def exponent_bytes(scale: Tensor) -> Tensor:
    """An MX scale is a power of two, and is stored as the exponent field of its float32."""
    return (scale.contiguous().view(torch.int32) >> 23).to(torch.uint8)


def is_quantized(served: Served) -> bool:
    return bool(served.kv) or any(layer.weight or layer.input for layer in served.layers.values())


def left_alone(served: Served) -> list[str]:
    """The layers that an engine would quantize unless told not to. A tied head has no tensor of its own."""
    heads = [name for name, site in served.stored.sites.items() if site.kind == "head"]
    tied = [name for name in heads if name not in served.memory_names.values()]
    plain = [name for name, layer in served.layers.items() if not (layer.weight or layer.input)]
    return plain + tied + served.other_linear_layers()


def refuse_fused_experts(served: Served, format_name: str) -> None:
    if fused := [name for name, layer in served.layers.items() if len(layer.shape) > 2 and layer.weight]:
        raise UserError(
            f"--format {format_name} packs experts one by one, and this family stores them as one tensor "
            f"({engines.name_some(fused)}). Use --format bf16, or calibrate with --ignore experts."
        )


def refuse_adapter(served: Served, format_name: str) -> None:
    if served.has_adapter:
        raise UserError(
            f"--format {format_name} cannot hold the adapter of a QLoRA stage. Use --format compressed-tensors for "
            "the packed base with its adapter, or --format bf16 to merge them."
        )


def refuse_partial_kv(served: Served, format_name: str) -> None:
    keyed = [name.rpartition(".")[0] for name in served.layers if name.endswith(("k_proj", "qkv_proj", "c_attn"))]
    if served.kv and (plain := [name for name in keyed if name not in served.kv]):
        raise UserError(
            f"--format {format_name} quantizes the KV cache of all layers or of none, and this stage leaves out "
            f"{engines.name_some(plain)}. Calibrate with one KV rule for all layers, or use --format bf16."
        )


def lost_rounding(served: Served, format_name: str) -> list[str]:
    """For the formats that hold only weights."""
    lost = sorted({f"inputs ({layer.input})" for layer in served.layers.values() if layer.input})
    lost += sorted({f"the KV cache ({spec})" for spec in served.kv.values()})
    text = f"--format {format_name} keeps the trained weights, but not the rounding of {' or '.join(lost)}"
    return [f"{text}, so its loss will differ from the stage's."] if lost else []


def vllm_commands(served: Served, folder: str, packed: bool = True, adapter_rank: int = 0) -> list[str]:
    layers = served.layers if packed else {}
    sizes = ", ".join(map(str, engines.tensor_parallel_sizes(layers, served.config)))
    command = engines.vllm_command(folder, layers, adapter_rank)
    remote_code = ["--trust-remote-code"] if getattr(served.config, "auto_map", None) else []
    return [" ".join([command, *remote_code]), f"# --tensor-parallel-size can be {sizes}"]
