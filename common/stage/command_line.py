"""From the command line, --config or keywords to a script's dataclass of flags, or to an answer for a wrong one."""

import argparse
import dataclasses
import json
import math
import os
import re
import shlex
import sys
import types
import typing
from fnmatch import fnmatch
from functools import partial
from itertools import pairwise
from os.path import expanduser
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ..system.errors import UserError, did_you_mean
from ..system.textfiles import read_settings
from .flags import DistillationFlags, ModelFlags, StageFlags, documented_fields, name_of_script, output_dir_of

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
    "push_to_hub hub_*": "Run export.py, then upload its folder with `hf upload`.",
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
_PATHS = {"model_name_or_path", "original_model", "teacher_model", "output_dir", "cache_dir", "resume_from_checkpoint"}
_PATHS |= {"dataset", "eval_dataset", "quant_cfg", "recipe"}
Flags = TypeVar("Flags", bound=ModelFlags)
_BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}. See --help.")


def parse_flags(flags_class: type[Flags], /, **keywords: Any) -> Flags:
    """Defaults, overridden by --config, overridden by the command line or, if there are any, by the keywords."""
    script = "" if keywords else Path(sys.argv[0]).stem
    if keywords:
        values = _parse(flags_class, _as_arguments(keywords), origin="keywords")
    else:
        origin, wants_help = Path(sys.argv[0]).name, {"-h", "--help"}.intersection(sys.argv[1:])
        if wants_help and int(os.environ.get("RANK", 0)):
            sys.exit(0)
        values = _parse(flags_class, ["--help"] if wants_help else sys.argv[1:], origin)
    if config := values.pop("config", None):
        if not isinstance(settings := read_settings(expanduser(config)), dict | None):
            raise UserError(f"--config {config} must map flag names to values, such as `learning_rate: 1e-5`.")
        values = _parse(flags_class, _as_arguments(settings or {}), origin=config) | values
        if "config" in values:
            raise UserError(f"{config}: a config file cannot name another (config). Put all the flags in one.")

    own = {name: value for name, value in values.items() if name in documented_fields(flags_class)}
    for name in own.keys() & _PATHS:  # a shell does this, but not in a config file or after --name=
        own[name] = [*map(expanduser, own[name])] if isinstance(own[name], list) else expanduser(own[name])
    flags = flags_class(**own, given=frozenset(own), script_name=script)
    flags.output_dir = output_dir_of(flags)
    if unused := [f"--{name}" for name in values if name not in own]:
        from ..system.ranks import warn  # it imports torch, which --help does without

        # One config file often serves a whole chain, so these are not errors.
        warn(f"{name_of_script(flags)}.py has no use for {', '.join(unused)}.")
    return flags


def _parse(flags_class: type, arguments: list[str], origin: str) -> dict[str, Any]:
    """The flags that `arguments` set, and no defaults."""
    about, layout = sys.modules[flags_class.__module__].__doc__, argparse.RawDescriptionHelpFormatter
    parser = _Parser(origin, "%(prog)s [flags]", about, formatter_class=layout, allow_abbrev=False)
    parser.argument_default = argparse.SUPPRESS
    parser.add_argument("--config", metavar="FILE", help="YAML or JSON with defaults for any of these flags")
    own, hints = documented_fields(flags_class), typing.get_type_hints(StageFlags) | typing.get_type_hints(flags_class)
    groups: dict[str, Any] = {}
    for name, field in (own | {n: f for n, f in documented_fields(StageFlags).items() if n not in own}).items():
        owners = [base for base in reversed(flags_class.__mro__) if name in vars(base).get("__annotations__", ())]
        title = str(owners[0].__doc__) if owners and owners[0].__module__ == ModelFlags.__module__ else "This script"
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        _add_flag(groups[title], field, hints[name], shown=name in own)

    values, unknown = parser.parse_known_args(arguments)
    if unknown:
        raise UserError(_explain_unknown(unknown, list(own), origin))
    return vars(values)


def _add_flag(group: Any, field: dataclasses.Field, hint: Any, shown: bool) -> None:
    options: dict[str, Any] = {"choices": field.metadata["choices"]}
    if typing.get_origin(hint) is list:
        options |= {"nargs": "*", "action": "extend"}
    kind = typing.get_args(hint)[0] if typing.get_origin(hint) in (list, types.UnionType) else hint
    if kind is bool:
        options |= {"nargs": "?", "const": True}
    if not options["choices"]:
        options["metavar"] = {bool: "true|false", int: "N", float: "X"}.get(kind, "TEXT")
    text = field.metadata["help"]
    if field.default not in (None, "", dataclasses.MISSING):
        others = [f"{value} with --{flag.replace('=', ' ')}" for flag, value in (field.metadata["when"] or {}).items()]
        usual = str(field.default).lower() if kind is bool else str(field.default)
        text += f" (default: {'; '.join([usual, *others])})"
    options["help"] = text.replace("%", "%%") if shown else argparse.SUPPRESS
    group.add_argument(f"--{field.name}", type=partial(_convert, kind, field.metadata["at_least"]), **options)


def _convert(kind: type, at_least: float | None, text: str) -> Any:
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise argparse.ArgumentTypeError(f"{text!r} is neither true nor false")
        return _BOOLEANS[text.lower()]
    if kind not in (int, float):
        return kind(text)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' if kind is int else ''}number")
    if kind is int and abs(number) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text} is too large: give less than 2^63")
    if at_least is not None and number < at_least:
        raise argparse.ArgumentTypeError(f"{text} is too small: give at least {at_least}")
    return int(text) if kind is int and text.strip().isdecimal() else kind(number)  # a float has only 53 bits


def _as_arguments(settings: dict[str, Any]) -> list[str]:
    """Keywords or a config file as the command line that they stand for, so that all are checked by the same code."""
    arguments = []
    for key, value in settings.items():
        name = str(key).strip().lstrip("-").replace("-", "_").lower()
        if value is None:
            continue
        if isinstance(value, list | tuple) and name != "quant_cfg":
            arguments += [f"--{name}={item}" for item in value]
        else:
            arguments.append(f"--{name}={json.dumps(value) if isinstance(value, dict | list) else value}")
    return arguments


def _explain_unknown(unknown: list[str], known: list[str], origin: str) -> str:
    names = [word[2:].partition("=")[0] for word in unknown if word.startswith("--")]
    if not names:
        return f"{origin}: {unknown[0]!r} belongs to no flag. Flags are written --name value; see --help."
    turned_off = re.search(r"--distill[= ](false|no|off|0)\b", " ".join(unknown).lower())
    asks_to_distil = {"distill", *documented_fields(DistillationFlags)}.intersection(names) and not turned_off
    if asks_to_distil and "teacher_model" not in known:
        if origin == "keywords":
            return f"{names[0]} is for a script that distils, such as qad.py. Call that one."
        pairs = [(last, word) for last, word in pairwise(sys.argv) if word.partition("=")[0] != "--distill"]
        rest = [word for last, word in pairs if not (last == "--distill" and word.lower() in _BOOLEANS)]
        return f"{origin} does not distil; qad.py does. Run:\n\n    {command_for('qad', rest)}"
    answers = []
    for name in names:
        nearest = did_you_mean(f"--{name}", [f"--{flag}" for flag in known]).strip()
        answer = next((_ANSWERS[key] for key in _ANSWERS if any(fnmatch(name, glob) for glob in key.split())), None)
        answers.append(f"--{name} is not a flag here. {answer or nearest or 'See --help.'}")
    return f"{origin}: " + "\n".join(answers)


def command_for(script: str, arguments: list[str], ranks: int | None = None) -> str:
    """A line to paste into a shell."""
    ranks = ranks or int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    launcher = ["torchrun", "--nproc_per_node", str(ranks)] if ranks > 1 else ["python"]
    if os.environ.get("NANOQAT_LAUNCHER"):
        return shlex.join([*([*launcher, "-m"] if ranks > 1 else []), "nanoqat", script, *arguments])
    path = Path(__file__).resolve().parents[2] / f"{script}.py"
    return shlex.join([*launcher, path.name if path.parent == Path.cwd() else str(path), *arguments])
