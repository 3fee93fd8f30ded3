"""Print the sizing table of docs/clusters.md, from the formula that --dry_run uses. It needs no weights.

python -m benchmarks.sizing_table
"""

import torch
from transformers import AutoConfig

from common.model.architecture import describe_layers
from common.planning.memory import MemoryOptions, Workload, estimate
from common.quant.formats import Spec
from common.quant.plan import Adapter, Plan
from common.storage.hub import Access, empty_model

SHAPE = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
LLAMA = {"model_type": "llama", "vocab_size": 128256}
QWEN = {"model_type": "qwen3_moe", "vocab_size": 151936, "head_dim": 128, "num_experts": 128}
MODELS = {  # the shapes of Llama 3.2 1B, Llama 3.1 8B, Qwen3-30B-A3B and Llama 3.1 70B, and a number of ranks
    "1B": (LLAMA | {"tie_word_embeddings": True}, (2048, 8192, 16, 32, 8), 1),
    "8B": (LLAMA, (4096, 14336, 32, 32, 8), 8),
    "30B-A3B": (QWEN | {"moe_intermediate_size": 768, "num_experts_per_tok": 8}, (2048, 6144, 48, 32, 4), 16),
    "70B": (LLAMA, (8192, 28672, 80, 64, 8), 64),
}
MODES = {  # trains, has a teacher, has an adapter, is packed
    "`calibrate.py`": (False, False, False, False),
    "`qat.py`": (True, False, False, False),
    "`qad.py`": (True, True, False, False),
    "`qad.py --lora`": (True, True, True, False),
    "`qad.py --lora --compress`": (True, True, True, True),
}


def main() -> None:
    print(f"| Model | Ranks | {' | '.join(MODES)} | Checkpoint |\n" + "|---" * (len(MODES) + 3) + "|")
    for name, (settings, shape, ranks) in MODELS.items():
        config = AutoConfig.for_model(**settings, **dict(zip(SHAPE, shape, strict=True)), dtype=torch.bfloat16)
        model = empty_model(config, Access())
        layer_infos = describe_layers(model)
        weights = {
            layer: Spec("INT4", "group", 128) for layer, info in layer_infos.items() if info.role == "projection"
        }
        needs = []
        for trains, distils, adapts, packed in MODES.values():
            plan = Plan(weights=weights, packed=packed, adapter=Adapter(8, 16, list(weights)) if adapts else None)
            options = MemoryOptions(do_train=trains, gradient_checkpointing=True)
            work = Workload(ranks, batch_tokens=4 * 2048, calibration_tokens=1, steps=0, device_kind="accelerator")
            needs.append(estimate(model, model if distils else None, plan, options, work))
        cells = " | ".join(f"{each.memory / 1e9:.0f}" for each in needs)
        print(f"| {name} | {ranks} | {cells} | {needs[1].checkpoint / 1e9:.0f} |")


if __name__ == "__main__":
    main()
