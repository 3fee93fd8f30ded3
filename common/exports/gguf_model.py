"""--format gguf: llama.cpp's Q4_0, Q8_0 and MXFP4 blocks, filled with the trained codes.

A block is 32 neighbours in a row: their scale, then their codes. A longer group repeats its scale in each block.
"""

import math
import re
import shlex
import statistics
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..quant.formats import Spec
from ..quant.quantizers import to_fields
from ..schemes.engines import name_some
from ..system.errors import UserError
from . import gguf_tokenizer
from .advice import lost_rounding, refuse_adapter
from .checked_writing import bytes_checksum, each_tensor, exponent_bytes, require_match, value_checksum
from .coded_model import CodedMatrix, CodedModel

ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), gguf.MODEL_ARCH.LLAMA),
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
}
BLOCK_TYPES = {"INT4": Type.Q4_0, "INT8": Type.Q8_0, "MXFP4": Type.MXFP4}
FILE_TYPES = {Type.MXFP4: "MOSTLY_MXFP4_MOE", Type.F32: "ALL_F32"}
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


def refuse(what: str, fix: str = "Use --format compressed-tensors.") -> UserError:
    return UserError(f"--format gguf cannot hold {what}. {fix}")


def check(model: CodedModel) -> list[str]:
    refuse_adapter(model, "gguf")
    config = model.config
    if config.model_type not in ARCHITECTURES:
        raise refuse(f"a {config.model_type} model, only {', '.join(ARCHITECTURES)}")
    add_settings(gguf.GGUFWriter(None, "check"), config)
    slots(model)
    gguf_tokenizer.splitting_rule(gguf_tokenizer.describe(model.tokenizer))
    warnings = lost_rounding(model, "gguf")
    if model.unchanged:
        warnings.append(f"A GGUF file holds only the text decoder, so {name_some(list(model.unchanged))} stay behind.")
    if (context := context_length(config)) < config.max_position_embeddings:
        warnings.append(f"llama.cpp has no sliding window for this family: the context is cut to {context} tokens.")
    return warnings


def block_type(name: str, spec: Spec, columns: int) -> Type:
    if spec.format in BLOCK_TYPES and spec.symmetric and spec.per != "block" and (spec.group_size or columns) % 32 == 0:
        return BLOCK_TYPES[spec.format]
    nearest = "INT8_W" if spec.grid.bits == 8 else "INT4_W" if spec.is_integer else "MXFP4_W"
    fix = f"Calibrate with --quant_cfg {nearest} in groups that 32 divides, or use --format compressed-tensors."
    raise refuse(f"{spec} ({name}, {columns} wide)", fix)


def slots(model: CodedModel) -> dict[str, Slot]:
    names = gguf.get_tensor_name_map(ARCHITECTURES[model.config.model_type], model.config.num_hidden_layers)
    found: dict[str, Slot] = {}
    for name, shape in model.shapes.items():
        if not (target := names.get_name(EXPERT.sub("", name), try_suffixes=(".weight", ".bias"))):
            raise refuse(f"the tensor {name}")
        layer = model.layers.get(name.removesuffix(".weight"))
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


def context_length(config: Any) -> int:
    window = None if config.model_type.startswith("gemma") else getattr(config, "sliding_window", None)
    return min(window or config.max_position_embeddings, config.max_position_embeddings)


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def gemma_query_factor(config: Any) -> float:
    """Our attention scale over llama.cpp's, which knows Gemma's 27B models by their depth."""
    is_27b = config.num_hidden_layers == (46 if config.model_type == "gemma2" else 62)
    assumed = config.hidden_size // config.num_attention_heads if is_27b else head_size(config)
    return math.sqrt(assumed / config.query_pre_attn_scalar)


def add_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    family, gemma = config.model_type, config.model_type.startswith("gemma")
    # llama.cpp has no key for these. It would load the file and compute something else.
    assumed: dict[str, Any] = {"hidden_activation": "gelu_pytorch_tanh"} if gemma else {"hidden_act": "silu"}
    assumed |= {} if family == "llama" else {"attention_bias": False}
    assumed |= {"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1} if "moe" in family else {}
    assumed |= {"use_bidirectional_attention": False, "attn_logit_softcapping": None} if "gemma3" in family else {}
    if family == "gemma2":
        scalar = round(config.query_pre_attn_scalar * gemma_query_factor(config) ** 2)
        assumed |= {"tie_word_embeddings": True, "query_pre_attn_scalar": scalar}
    for key, value in assumed.items():
        if (getattr(config, key, value) or None) != (value or None):  # configs spell "off" in several ways
            raise refuse(f"a {family} model with {key}={getattr(config, key)!r}; llama.cpp assumes {value!r}")

    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(context_length(config))
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size(config))
    writer.add_value_length(head_size(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if family in ("mixtral", "qwen3_moe"):
        writer.add_expert_count(config.num_local_experts if family == "mixtral" else config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(getattr(config, "moe_intermediate_size", config.intermediate_size))
    if gemma:
        add_gemma_settings(writer, config)

    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    kind, options = rope["rope_type"], set(rope) - {"rope_type", "type", "rope_theta"}
    if kind in ("linear", "yarn") and options <= {"factor", "original_max_position_embeddings"}:
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(rope["factor"])
        if kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    elif kind != "default" and (kind, family) != ("llama3", "llama"):
        raise refuse(f"the rope scaling {rope}")


def add_gemma_settings(writer: gguf.GGUFWriter, config: Any) -> None:
    full = [kind == "full_attention" for kind in config.layer_types]
    period = [*full, True].index(True) + 1
    if full != [(index + 1) % period == 0 for index in range(len(full))]:
        raise refuse(f"layer_types that do not repeat ({config.layer_types})")
    if period > 1 or config.model_type == "gemma2":
        writer.add_sliding_window(config.sliding_window)
        writer.add_sliding_window_pattern(period)
    if local := config.rope_parameters.get("sliding_attention"):
        if local["rope_type"] != "default":
            raise refuse(f"rope scaling in sliding layers ({local})")
        writer.add_rope_freq_base_swa(local["rope_theta"])
    if config.model_type == "gemma2":  # llama.cpp always caps Gemma 2; a cap this far away changes nothing
        writer.add_attn_logit_softcapping(config.attn_logit_softcapping or 1e6)
        writer.add_final_logit_softcapping(config.final_logit_softcapping or 1e6)
    elif config.final_logit_softcapping:
        writer.add_final_logit_softcapping(config.final_logit_softcapping)


def rope_divisors(config: Any) -> Tensor | None:
    """Llama 3 slows its low rotary frequencies. llama.cpp takes that as a tensor of divisors."""
    if config.rope_parameters.get("rope_type") != "llama3":
        return None
    exponents = torch.arange(0, head_size(config), 2) / head_size(config)
    return config.rope_parameters["rope_theta"] ** -exponents / ROPE_INIT_FUNCTIONS["llama3"](config, "cpu")[0]


def rearrange(config: Any, name: str, rows: Tensor) -> Tensor:
    """A tensor, or its rows of blocks, as llama.cpp's version of the model uses it."""
    if ARCHITECTURES[config.model_type] == gguf.MODEL_ARCH.LLAMA and re.search(r"\.[qk]_proj\.", name):
        # transformers rotates row j of a head with row j + half; llama.cpp's Llama rotates neighbours.
        return rows.unflatten(0, (-1, 2, head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
    if config.model_type.startswith("gemma") and name.endswith("norm.weight"):
        return (rows + 1) * (gemma_query_factor(config) if name.endswith("q_norm.weight") else 1)
    return rows


def blocks(coded: CodedMatrix, spec: Spec) -> Tensor:
    """The bytes of each row's blocks."""
    rows, columns = coded.codes.shape
    scale = coded.scale.expand(rows, -1).repeat_interleave((spec.group_size or columns) // 32, 1)[..., None]
    if spec.grid.bits == 8:
        codes = coded.codes.to(torch.int8).view(torch.uint8).reshape(rows, -1, 32)
    else:
        halves = to_fields(coded.codes, spec).reshape(rows, -1, 2, 16)
        codes = halves[:, :, 0] | halves[:, :, 1] << 4
    scale_bytes = scale.half().view(torch.uint8) if spec.is_integer else exponent_bytes(scale)
    return torch.cat([scale_bytes, codes], dim=-1).flatten(1)


def write_header(model: CodedModel, path: Path, layout: dict[str, Slot]) -> None:
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[model.config.model_type]])
    writer.add_name(Path(model.record["original_model"]).name)
    commonest = statistics.mode(slot.type for slot in layout.values() if len(slot.shape) > 1)
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES.get(commonest, f"MOSTLY_{commonest.name}")])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_settings(writer, model.config)
    gguf_tokenizer.add_tokenizer(writer, model.tokenizer, layout["token_embd.weight"].shape[0])
    for name, slot in layout.items():
        shape = (len(slot.sources), *slot.shape) if EXPERT.search(slot.sources[0]) else slot.shape
        writer.add_tensor_info(name, shape, np.dtype("float32"), slot.bytes_per_source * len(slot.sources), slot.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def write(model: CodedModel, folder: Path) -> None:
    """The header fixes where every tensor goes, so each is written as it comes, even one expert of many."""
    path, layout, config = folder / "model.gguf", slots(model), model.config
    extra = {} if (divisors := rope_divisors(config)) is None else {"rope_freqs.weight": divisors}
    layout |= {name: Slot(Type.F32, tuple(tensor.shape), [name]) for name, tensor in extra.items()}
    write_header(model, path, layout)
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
                data = item.codes if isinstance(item, CodedMatrix) else item
                data = rearrange(config, name, data.bfloat16() if slot.type == Type.BF16 else data.float())
                expected[name] = bytes_checksum(data)
            file.seek(offset)
            file.write(data.contiguous().view(torch.uint8).numpy().data)
            del item, data

    for name, (offset, slot) in places.items():
        data = torch.from_numpy(np.fromfile(path, np.uint8, slot.bytes_per_source, offset=offset))
        if slot.type in BLOCK_TYPES.values():
            found = value_checksum(torch.from_numpy(gguf.dequantize(data.view(slot.shape[0], -1).numpy(), slot.type)))
        else:
            found = bytes_checksum(data)
        require_match(name, found == expected[name])


def commands(model: CodedModel, folder: str) -> list[str]:
    return [shlex.join(["llama-server", "--model", f"{folder}/model.gguf"])]
