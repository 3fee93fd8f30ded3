"""--format gguf: one file for llama.cpp, whose blocks are filled with the trained codes.

The file has the chat template, up to three stop tokens, and the sampling settings of the generation config. As in
transformers, a model without `do_sample` answers greedily. Integer groups must be whole rows or multiples of 32. RoPE
may be scaled as in Llama 3, linearly, by YaRN with its default options, or by Phi's LongRoPE.

These differences from transformers remain:

- llama.cpp has a sliding window only for Gemma and gpt-oss, so for other families the context is limited to the window.
- It skips Qwen's Unicode normalization, and rounds the ends of gpt-oss's YaRN ramp.
- It cannot imitate every tokenizer (gguf_reading.py). Of published ones, only SmolLM2's and GPT-2's were compared.
"""

import math
import re
import shlex
import statistics
import tempfile
import zlib
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ..quant.formats import Spec
from ..schemes.engines import name_some
from ..schemes.gguf_mixes import with_llama_cpp_widths
from ..system.files import write_text
from . import gguf_tokenizer, ollama
from .advice import lost_rounding, refuse_adapter
from .checked_writing import bytes_checksum, each_tensor, require_match, value_checksum
from .coded_model import CodedMatrix, CodedModel
from .gguf_blocks import blocks, type_name
from .gguf_families import ARCHITECTURES, add_settings, context_length, name_to_look_up, rearrange, refuse, rope_tensors
from .gguf_reading import reading_of

FILE_TYPES = {Type.MXFP4: "MOSTLY_MXFP4_MOE", Type.F32: "ALL_F32"}
SAMPLING_KEYS = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}
EXPERT = re.compile(r"(?<=\.experts)\.(\d+)")


class Slot(NamedTuple):
    """A tensor of the file, and the stage's tensors that fill it one after another: one, or a block's experts."""

    type: Type
    shape: tuple[int, ...]
    sources: list[str]

    @property
    def bytes_per_source(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * size


def check(model: CodedModel) -> list[str]:
    refuse_adapter(model, "gguf")
    model, config = model.in_matrices, model.config.get_text_config()
    if config.model_type not in ARCHITECTURES:
        raise refuse(f"a {config.model_type} model, only {', '.join(ARCHITECTURES)}")
    add_settings(gguf.GGUFWriter(None, "check"), config, {name: slot.shape for name, slot in slots(model).items()})
    for name, info in with_llama_cpp_widths(model.source.layer_infos, config).items():
        if (spec := model.plan.weights.get(name)) and info.shape[-1] % (
            spec.width_multiple if spec.grid.in_gguf else 32
        ):
            why = f"its blocks would straddle the runs of {info.shape[-1]} columns that llama.cpp reads"
            raise refuse(f"{spec} in {name}: {why}", "Give that layer a type with blocks of 32, such as IQ4_NL.")
    warnings = lost_rounding(model, "gguf")
    warnings += reading_of(model.tokenizer, model.chat_template).warnings
    warnings += ollama.modelfile(model)[1]
    if model.unchanged:
        warnings.append(f"A GGUF file holds only the text decoder, so {name_some(list(model.unchanged))} stay behind.")
    if unheard := model.source.stop_tokens[3:]:
        warnings.append(f"GGUF has keys for three stop tokens, so llama.cpp may not stop at the ids {unheard}.")
    if (context := context_length(config)) < config.max_position_embeddings:
        warnings.append(f"llama.cpp has no sliding window for this family: the context is cut to {context} tokens.")
    return warnings


def block_type(name: str, spec: Spec, columns: int) -> Type:
    if found := type_name(spec, columns):
        return Type[found]
    nearest = {2: "Q2_K", 3: "Q3_K_M", 4: "Q4_K_M", 5: "Q5_K_M", 6: "Q6_K", 8: "Q8_0"}[spec.grid.bits]
    fix = f"Calibrate with --quant_cfg {nearest}."
    raise refuse(f"{spec} ({name}, {columns} wide)", fix)


def slots(model: CodedModel) -> dict[str, Slot]:
    config = model.config.get_text_config()
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
    found: dict[str, Slot] = {}
    for name, shape in model.shapes.items():
        if not (target := names.get_name(EXPERT.sub("", name_to_look_up(name)), try_suffixes=(".weight", ".bias"))):
            raise refuse(f"the tensor {name}")
        layer = model.layers.get(name.removesuffix(".weight"))
        shape = layer.shape if layer else (shape[0], shape[2]) if len(shape) == 3 else shape  # [channels, 1, kernel]
        if layer and layer.weight:
            stored = block_type(name, layer.weight, shape[-1])
        else:
            matrix = layer and layer.kind != "router" and model.dtype == torch.bfloat16
            stored = Type.BF16 if matrix else Type.F32
        slot = found.setdefault(target, Slot(stored, shape, []))
        slot.sources.append(name)
        if slot.type != stored:
            raise refuse(f"experts of one block in different formats ({name_some(slot.sources)})")
    for slot in found.values():
        slot.sources.sort(key=lambda name: [int(number) for number in EXPERT.findall(name)])
    return found


def write_header(model: CodedModel, path: Path, layout: dict[str, Slot]) -> None:
    config = model.config.get_text_config()
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]])
    reading = reading_of(model.tokenizer, model.chat_template)
    writer.add_name(reading.name_for(model.public_name))
    commonest = statistics.mode(slot.type for slot in layout.values() if len(slot.shape) > 1)
    labels = (f"MOSTLY_{name}{size}" for name in (model.plan.quant_cfg, commonest.name) for size in ("", "_M"))
    label = next((label for label in labels if label in gguf.LlamaFileType.__members__), None)
    writer.add_file_type(gguf.LlamaFileType[label or FILE_TYPES[commonest]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_settings(writer, config, {name: slot.shape for name, slot in layout.items()})
    rows = layout["token_embd.weight"].shape[0]
    gguf_tokenizer.add_tokenizer(writer, model.tokenizer, rows, model.source.stop_tokens, reading)
    for name, value in model.sampling().items():
        getattr(writer, f"add_sampling_{SAMPLING_KEYS.get(name, name)}")(value)
    for name, slot in layout.items():
        shape = (len(slot.sources), *slot.shape) if EXPERT.search(slot.sources[0]) else slot.shape
        writer.add_tensor_info(name, shape, np.dtype("float32"), slot.bytes_per_source * len(slot.sources), slot.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _layout(model: CodedModel) -> tuple[dict[str, Slot], dict[str, Tensor]]:
    """Return every tensor's slot in the file, and the tensors that transformers computes but llama.cpp reads."""
    extra = rope_tensors(model.config.get_text_config())
    return slots(model) | {name: Slot(Type.F32, tuple(t.shape), [name]) for name, t in extra.items()}, extra


def write(model: CodedModel, folder: Path) -> None:
    model.checksum = _write_file(model.in_matrices, folder / "model.gguf")
    if modelfile := ollama.modelfile(model)[0]:
        write_text(folder / "Modelfile", modelfile)


def _write_file(model: CodedModel, path: Path) -> int:
    """Write the file, read it back, and return a checksum of all that it holds.

    The header fixes where every tensor goes, so each is written as it comes, even one expert of many.
    """
    (layout, extra), config = _layout(model), model.config.get_text_config()
    write_header(model, path, layout)
    checksum = zlib.crc32(path.read_bytes())
    places: dict[str, tuple[int, Slot]] = {}
    end = path.stat().st_size
    for slot in layout.values():
        end += -end % gguf.GGUF_DEFAULT_ALIGNMENT
        places |= {name: (end + index * slot.bytes_per_source, slot) for index, name in enumerate(slot.sources)}
        end += slot.bytes_per_source * len(slot.sources)

    expected = {}
    with path.open("r+b") as file:
        file.truncate(end + -end % gguf.GGUF_DEFAULT_ALIGNMENT)
        for name, item in chain(each_tensor(model), extra.items()):
            offset, slot = places[name]
            if isinstance(item, CodedMatrix) and item.spec:
                data = rearrange(config, name, blocks(item, item.spec))
                expected[name] = value_checksum(rearrange(config, name, item.values()))
            else:
                data, layer = item.codes if isinstance(item, CodedMatrix) else item, name.removesuffix(".weight")
                data = model.on_disk(layer, data) if data is item and layer in model.layers else data
                data = rearrange(config, name, data.bfloat16() if slot.type == Type.BF16 else data.float())
                expected[name] = bytes_checksum(data)
            file.seek(offset)
            file.write(data.contiguous().view(torch.uint8).numpy().data)
            del item, data

    for name, (offset, slot) in places.items():
        data = torch.from_numpy(np.fromfile(path, np.uint8, slot.bytes_per_source, offset=offset))
        if slot.type not in (Type.BF16, Type.F32):
            found = value_checksum(torch.from_numpy(gguf.dequantize(data.view(slot.shape[0], -1).numpy(), slot.type)))
        else:
            found = bytes_checksum(data)
        require_match(name, found == expected[name])
    return zlib.crc32(repr(expected).encode(), checksum)


def commands(model: CodedModel, folder: str) -> list[str]:
    return [shlex.join(["llama-server", "--model", f"{folder}/model.gguf"]), *ollama.commands(model, folder)]


def file_bytes(model: CodedModel) -> int:
    """Return the size that model.gguf will have. The header counts, since it holds the tokenizer."""
    model = model.in_matrices
    layout, _ = _layout(model)
    with tempfile.TemporaryDirectory() as folder:
        write_header(model, path := Path(folder) / "header", layout)
        sizes = [path.stat().st_size, *(slot.bytes_per_source * len(slot.sources) for slot in layout.values())]
    return sum(size + -size % gguf.GGUF_DEFAULT_ALIGNMENT for size in sizes)
