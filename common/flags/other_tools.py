"""Answer a flag that nanoqat does not have with what to use in its place."""

import re
import sys
from fnmatch import fnmatch
from itertools import pairwise

from ..system.commands import command_for
from ..system.errors import did_you_mean
from .groups import BOOLEANS, DistillationFlags, documented_fields

# For the flags that people bring from transformers' Trainer, TRL and ModelOpt's launch scripts.
_ANSWERS = {
    "model model_path model_name base_model": "Use --model_name_or_path.",
    "num_epochs epochs": "Use --num_train_epochs.",
    "lr": "Use --learning_rate.",
    "train_bs batch_size auto_find_batch_size": "Use --per_device_train_batch_size.",
    "eval_bs": "Use --per_device_eval_batch_size.",
    "accum_steps": "Use --gradient_accumulation_steps.",
    "max_seq_length max_length block_size seq_length": "Use --model_max_length.",
    "dataset_name train_file data_path": "Use --dataset.",
    "validation_file": "Use --eval_dataset.",
    "dataset_config_name": "Use --dataset_config.",
    "dataset_text_field": "Use --columns text=NAME.",
    "max_train_samples train_samples": "Use --train_size.",
    "max_eval_samples eval_samples": "Use --eval_size.",
    "num_calibration_samples": "Use --calib_size.",
    "qformat": "Use --quant_cfg.",
    "data_seed": "Use --seed.",
    "use_peft use_lora": "Use --lora.",
    "lora_r": "Use --lora_rank.",
    "lora_dropout": "The adapter is merged inside the quantizer, where dropout has no place. Leave it out.",
    "warmup_ratio": "Use --warmup_steps, where a value below 1 is a share of all steps.",
    "eval_strategy evaluation_strategy eval_delay": "Use --eval_steps N; 0 evaluates at the start and the end only.",
    "eval_on_start": "The start is always evaluated, unless --do_eval is false. Leave it out.",
    "save_strategy": "Use --save_steps N or --save_minutes N; 0 turns each off.",
    "logging_strategy logging_first_step": "Use --logging_steps N.",
    "logging_dir run_name project": "Logs go to --output_dir and take its name; see --report_to.",
    "metric_for_best_model greater_is_better": "--load_best_model_at_end goes by the script's own loss on the "
    "evaluation data. Leave it out.",
    "fsdp* use_fsdp2 backend deepspeed ddp_* local_rank accelerator_config config_file parallelism_*": "Every run is "
    "sharded with FSDP2 over torchrun's ranks; --shard_size and --cpu_offload tune that. Leave it out.",
    "fp16* dtype torch_dtype bf16_full_eval half_precision_backend": "Compute is in bfloat16, or in float32 with "
    "--bf16 false. Leave it out.",
    "tf32": "TF32 would change the codes, so float32 products stay exact; --bf16 gives the speed. Leave it out.",
    "optim optim_* adafactor": "The optimizer is fused AdamW. For another, copy the script and change that line, as "
    "examples/qad_muon.py does.",
    "lr_scheduler_kwargs": "Choose a schedule with --lr_scheduler_type and --warmup_steps.",
    "dataloader_* preprocessing_num_workers dataset_num_proc remove_unused_columns group_by_length "
    "train_sampling_strategy": "Data is tokenized once, in parallel, and packed (--packing); no row is dropped to "
    "fill a batch. Leave it out.",
    "eval_accumulation_steps prediction_loss_only use_liger_kernel liger_*": "The loss is computed in chunks and no "
    "logits are kept. Leave it out.",
    "gradient_checkpointing_kwargs activation_checkpointing*": "Use --gradient_checkpointing, which has no options.",
    "enable_jit_checkpoint": "SIGTERM and SIGUSR1 always save a checkpoint. Leave it out.",
    "ignore_data_skip": "A resume always goes on with the next rows. Leave it out.",
    "use_cache": "Training uses no cache, and the saved config keeps the model's own setting. Leave it out.",
    "distill": "The script decides that: qad.py distils, and qat.py learns labels. Leave it out.",
    "pyt_ckpt_path export_path": "Use export.py's --model_name_or_path and --output_dir.",
    "save_safetensors save_only_model save_on_each_node": "Results are always safetensors, and checkpoints always "
    "hold all that a resume needs. Leave it out.",
    "push_to_hub hub_*": "export.py uploads, with --push_to_hub, --hub_model_id and --hub_private_repo. Log in with "
    "`hf auth login`.",
    "use_cpu no_cuda": "To run on the CPU, set CUDA_VISIBLE_DEVICES to nothing.",
    "torch_compile_*": "Use --torch_compile true or false.",
    "assistant_only_loss completion_only_loss": "Only the assistant's turns carry labels already. Leave it out.",
    "average_tokens_across_devices": "The loss is always divided by the step's global token count. Leave it out.",
    "label_smoothing_factor neftune_noise_alpha criterion": "For another loss, copy the script and change its loss.",
    "log_level* disable_tqdm include_* skip_memory_metrics": "Speed and memory are always reported, by the first "
    "rank only. Leave it out.",
    "do_predict": "Score an export with your evaluation harness; see docs/serving.md.",
    "sparsity prune_algorithm": "Prune with calibrate.py or sparse_finetune.py; later stages keep the masks.",
    "prune_steps recipe recipe_*": "That belongs to sparse_finetune.py. To quantize, use --quant_cfg.",
    "format": "That belongs to export.py.",
}


def explain_unknown(unknown: list[str], known: list[str], origin: str) -> str:
    """Return the message for these words of a command line, which no flag of the script has taken."""
    names = [word[2:].partition("=")[0] for word in unknown if word.startswith("--")]
    if not names:
        return f"{origin}: {unknown[0]!r} belongs to no flag. Flags are written --name value; see --help."
    turned_off = re.search(r"--distill[= ](false|no|off|0)\b", " ".join(unknown).lower())
    asks_to_distil = {"distill", *documented_fields(DistillationFlags)}.intersection(names) and not turned_off
    if asks_to_distil and "teacher_model" not in known:
        if origin == "keywords":
            return f"{names[0]} is for a script that distils, such as qad.py. Call that one."
        pairs = [(last, word) for last, word in pairwise(sys.argv) if word.partition("=")[0] != "--distill"]
        rest = [word for last, word in pairs if not (last == "--distill" and word.lower() in BOOLEANS)]
        return f"{origin} does not distil; qad.py does. Run:\n\n    {command_for('qad', rest)}"
    answers = []
    for name in names:
        nearest = did_you_mean(f"--{name}", [f"--{flag}" for flag in known]).strip()
        answer = next((_ANSWERS[key] for key in _ANSWERS if any(fnmatch(name, glob) for glob in key.split())), None)
        answers.append(f"--{name} is not a flag here. {answer or nearest or 'See --help.'}")
    return f"{origin}: " + "\n".join(answers)
