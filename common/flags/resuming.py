"""The flags of a command that goes on with an earlier run: which must agree with it, and which may change."""

import json
from pathlib import Path
from typing import Any

from ..storage.run_folder import START_AGAIN
from ..system.errors import UserError
from ..system.machine import Machine
from ..system.ranks import say
from .settings import BATCH_FLAGS, DECIDED, Settings

# These change how a run is carried out or watched, and not what it computes.
_MAY_CHANGE = {
    *("output_dir", "overwrite_output_dir", "original_model", "cache_dir", "dry_run", "resume_from_checkpoint"),
    *("logging_steps", "eval_steps", "save_steps", "save_minutes", "save_total_limit", "report_to", "eval_answers"),
    *("torch_compile", "gradient_checkpointing", "full_determinism", "shard_size", "cpu_offload", "encoding"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size", "ddp_timeout"),
    *("device_memory", "num_gpus", "skip_memory_check"),
    *("trust_remote_code", "attn_implementation"),  # these let code run, so a stored run must never set them
}
_MOVABLE = ("model_name_or_path", "teacher_model", "dataset", "eval_dataset")  # these are known by their contents


def resumed_settings(flags: Settings, earlier: dict[str, Any]) -> Settings:
    """Return the settings that the run began with. Refuse a value that somebody asked for, if it differs."""
    moved = {name: getattr(flags, name) for name in _MOVABLE if _may_have_moved(name, flags, earlier)}
    kept, conflicts, new_defaults = {}, list[str](), list[str]()
    for name in flags.taken:
        if name not in earlier or name in _MAY_CHANGE or name in moved:
            continue
        now = json.loads(json.dumps(getattr(flags, name), default=str))  # as run.json would have it
        if now == earlier[name]:
            kept[name] = getattr(flags, name)
            continue
        kept[name] = earlier[name]
        # The run may have adjusted this very value. But one that is only now given would be used as it is.
        is_newly_given = name in flags.given and name not in earlier["given"] and name != "model_max_length"
        if is_newly_given or now != earlier["unresolved"].get(name, earlier[name]):
            is_asked_for = name in flags.set_explicitly or name in earlier["given"]
            (conflicts if is_asked_for else new_defaults).append(f"--{name} is {now} but was {earlier[name]}")

    if flags.script_name != earlier["script"]:
        conflicts.insert(0, f"script is {flags.script_name} but was {earlier['script']}")
    if conflicts:
        fix = f"Use those, {START_AGAIN}"
        raise UserError(f"{flags.output_dir} holds a run with other settings: {'; '.join(conflicts)}. {fix}")
    if new_defaults:
        say(f"The run keeps the defaults that it began with: {'; '.join(new_defaults)}.")
    decided = {name: earlier[name] for name in DECIDED}
    return flags.having(**decided | kept | moved, chosen=flags.chosen | kept.keys())


def _may_have_moved(name: str, flags: Settings, earlier: dict[str, Any]) -> bool:
    """Return whether the flag names as many things as before, each the same or a path whose contents get checked."""

    def as_list(value: str | list[str] | None) -> list[str]:
        return [value] if isinstance(value, str) else value or []

    now, then = as_list(getattr(flags, name)), as_list(earlier.get(name))
    if not now or len(now) != len(then) or (name == "teacher_model" and "teacher" not in earlier["identities"]):
        return False
    return all(new == old or Path(new).exists() for new, old in zip(now, then, strict=True))


def check_same_batch(flags: Settings, earlier: dict[str, Any]) -> None:
    """Refuse another global batch size. If only the number of ranks changed, they share out the same sequences."""
    size = flags.per_device_train_batch_size * flags.gradient_accumulation_steps * flags.picked(Machine).ranks
    is_split_anew = flags.do_train and any(getattr(flags, name) != earlier[name] for name in BATCH_FLAGS)
    if is_split_anew and size != flags.global_batch_size:
        now = f"--per_device_train_batch_size x --gradient_accumulation_steps x ranks is {size}"
        raise UserError(f"{now}, but the run's global batch is {flags.global_batch_size}. Keep that, {START_AGAIN}")
