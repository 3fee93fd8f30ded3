"""Quantize or prune a model without training it. The other scripts begin with the same step.

    python calibrate.py --quant_cfg INT4_W
    python calibrate.py --quant_cfg NVFP4_W_NVFP4_A --dataset my_text.jsonl --calib_size 256
    torchrun --nproc_per_node 8 calibrate.py --sparsity 2:4 --quant_cfg INT4_W

It holds one block of the model in memory at a time, so one GPU is enough. Give the result to export.py, or as
--model_name_or_path to qad.py, qat.py or sparse_finetune.py.
"""

from dataclasses import dataclass
from typing import Any

import common


@dataclass
class Flags(common.PruningFlags, common.RunFlags, common.QuantizationFlags, common.DataFlags, common.ModelFlags):
    pass


def main(**keywords: Any) -> None:
    flags = common.parse_flags(Flags, **keywords)
    if run := common.open_run(flags):  # None after --dry_run, or when already finished
        common.calibrate(run)
        model = common.load_model(run)
        common.train(run, model)  # with no loss, this only evaluates
        common.save(run, model)


if __name__ == "__main__":
    common.launch(main)
