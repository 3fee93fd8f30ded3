"""Write a stage, or one of its checkpoints, as the model that an engine serves.

    python export.py --model_name_or_path out/qat
    python export.py --model_name_or_path out/qad --format gguf --output_dir out/gguf
    python export.py --model_name_or_path out/qat/checkpoint-500 --format bf16 --output_dir out/step-500
    python export.py --model_name_or_path out/qat --push_to_hub --hub_model_id my-model

    --format compressed-tensors   packed codes and scales, for vLLM and transformers
    --format gguf                 llama.cpp's blocks in model.gguf, for it and Ollama
    --format mlx                  integer codes with scales and biases, for mlx-lm
    --format modelopt             FP8 or NVFP4, for TensorRT-LLM and vLLM
    --format mxfp4                MXFP4 experts as gpt-oss is published, for vLLM and transformers
    --format bf16                 the quantized values as an ordinary model, for anything that reads one

Nothing is quantized again: the codes that are written are the codes that were trained. One tensor is in memory at a
time, so one process on a CPU is enough for any model. docs/serving.md has the details.
"""

import math
from dataclasses import dataclass
from typing import Any

import common
from common import exports


@dataclass
class Flags(common.ModelFlags):
    format: str | None = common.flag(
        None,
        "what to write (default: gguf for llama.cpp's types, else what vLLM and transformers both read)",
        choices=list(exports.FORMATS),
    )
    push_to_hub: bool = common.flag(False, "also upload the export to the Hugging Face Hub")
    hub_model_id: str | None = common.flag(None, "the repository, as name or owner/name (default: --output_dir's name)")
    hub_private_repo: bool = common.flag(True, "false makes a new repository public, and allows one that already is")


def size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.2f} MB"


def export(flags: Flags) -> None:
    # Everything that can be refused is refused here, before any weight is read.
    flags.format = flags.format or common.usual_export_format(flags)
    exports.check_destination(flags, flags.format)
    repository = exports.repository_for(flags)
    writer = exports.format_module(flags.format)
    served = common.open_served(flags)
    warnings = exports.check(served, flags.format)
    for warning in warnings:
        common.warn(warning)

    if left_behind := served.source.files_left_out():
        common.say(f"Left behind, since no loader reads them: {', '.join(left_behind)}.")

    before = sum(map(math.prod, (served.shapes | served.unchanged).values())) * served.dtype.itemsize
    common.say(
        f"Exporting {flags.model_name_or_path} ({size(before)} unpacked) to {flags.output_dir} as {flags.format}."
    )
    if flags.dry_run:
        common.say(f"Dry run: --format {flags.format} can hold this stage. Nothing was written.")
        return

    with exports.whole_or_absent(flags, flags.format) as draft:
        writer.write(served, draft)
        if served.has_adapter and flags.format == "compressed-tensors":
            served.save_adapter(draft / "adapter_model")
        # The card travels with the folder, so its commands are to be run inside it.
        card = exports.model_card(served, flags.format, writer.commands(served, "."), warnings, flags.cache_dir)
        (draft / "README.md").write_text(card, encoding="utf-8")
        after = exports.weight_bytes(draft)

    common.say("Checked: the written weights are exactly the trained ones.")
    common.say(f"Size: {size(before)} -> {size(after)} ({after / before:.0%})")
    common.say("\n    ".join(["Serve it with:", *writer.commands(served, flags.output_dir)]))
    if repository:
        common.say(f"Pushed to {exports.push(flags, repository)}.")


def main(**keywords: Any) -> None:
    flags = common.parse_flags(Flags, **keywords)
    common.on_main(lambda: export(flags))


if __name__ == "__main__":
    common.launch(main)
