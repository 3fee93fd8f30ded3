"""What several formats must refuse or warn about, and how vLLM serves them."""

from ..schemes import engines
from ..system.errors import UserError
from .coded_model import CodedModel


def check_experts_apart(model: CodedModel, format_name: str) -> list[str]:
    """Refuse or warn about experts that must be packed one by one. `model` has them apart already."""
    if not any(map(model.is_interleaved, model.taken_apart)):
        return []
    if any(layer.kind == "expert" and layer.weight and layer.weight.per == "block" for layer in model.layers.values()):
        why = "the rows of their gate and up projections alternate, so a block of scales spans both"
        raise UserError(f"--format {format_name} cannot hold these experts: {why}.")
    return ["vLLM cannot load this family's packed experts, but from --format mxfp4."]


def refuse_adapter(model: CodedModel, format_name: str) -> None:
    if model.has_adapter:
        raise UserError(f"--format {format_name} cannot hold the adapter of a QLoRA stage.")


def refuse_partial_kv(model: CodedModel, format_name: str) -> None:
    keyed = [name.rpartition(".")[0] for name in model.layers if name.endswith(("k_proj", "qkv_proj", "c_attn"))]
    if model.kv and (plain := [name for name in keyed if name not in model.kv]):
        why = f"quantizes the KV cache of all layers or of none, and this stage leaves out {engines.name_some(plain)}"
        raise UserError(f"--format {format_name} {why}. Calibrate with one KV rule for all layers.")


def lost_rounding(model: CodedModel, format_name: str) -> list[str]:
    """Return a warning if a format that holds only weights drops the quantization of activations or the KV cache."""
    lost = sorted({f"activations ({layer.input})" for layer in model.layers.values() if layer.input})
    lost += sorted({f"the KV cache ({spec})" for spec in model.kv.values()})
    text = f"--format {format_name} keeps the trained weights, but not the rounding of {' or '.join(lost)}"
    return [f"{text}, so its loss will differ from the stage's."] if lost else []


def vllm_commands(model: CodedModel, folder: str, packed: bool = True, adapter_rank: int = 0) -> list[str]:
    layers = model.layers if packed else {}
    sizes = ", ".join(map(str, engines.tensor_parallel_sizes(layers, model.config.get_text_config())))
    command = engines.vllm_command(folder, layers, adapter_rank)
    remote_code = ["--trust-remote-code"] if getattr(model.config, "auto_map", None) else []
    return [" ".join([command, *remote_code]), f"# --tensor-parallel-size can be {sizes}"]
