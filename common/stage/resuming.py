"""What an output directory already holds, and whether this command may go on with it."""

import json
import shutil
from pathlib import Path
from typing import Any

from ..storage import migration
from ..storage.checkpoint_files import MANIFEST, check_whole_together, list_checkpoints, read_manifest
from ..storage.output_folder import OutputFolder
from ..system.errors import UserError
from ..system.files import read_json
from ..system.ranks import on_main, say, warn, world_size
from .flags import DECIDED, Settings

# These change how a run is carried out or watched, and not what it computes.
_MAY_CHANGE = {
    *("output_dir", "overwrite_output_dir", "original_model", "cache_dir", "dry_run", "resume_from_checkpoint"),
    *("logging_steps", "eval_steps", "save_steps", "save_minutes", "save_total_limit", "report_to"),
    *("torch_compile", "gradient_checkpointing", "full_determinism", "shard_size", "cpu_offload", "encoding"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size", "ddp_timeout"),
    "eval_answers",
    *("trust_remote_code", "attn_implementation"),  # these let code run, so a stored run must never set them
}
START_AGAIN = "or start again with another --output_dir or with --overwrite_output_dir."
_MOVABLE = ("model_name_or_path", "teacher_model", "dataset", "eval_dataset")  # known by their contents


def named_checkpoint(flags: Settings) -> Path | None:
    """As in transformers, `true` means the newest, which is what happens anyway."""
    name = flags.resume_from_checkpoint or "true"
    return None if name.lower() in ("true", "latest") else Path(name)


def earlier_settings(flags: Settings) -> dict[str, Any] | None:
    """The run.json that this command has to agree with. A run that left nothing behind binds no one."""
    folder, named = Path(flags.output_dir), named_checkpoint(flags)
    if named and flags.overwrite_output_dir and named.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"--overwrite_output_dir would delete --resume_from_checkpoint {named}. Leave one out.")
    has_work = any(any(folder.glob(pattern)) for pattern in ("nanoqat.json", "checkpoint-*", "start/*.safetensors"))
    if (folder / "run.json").exists() and not flags.overwrite_output_dir:
        settings = migration.read_settings(folder / "run.json")
        if "unresolved" not in settings:
            raise UserError(f"--output_dir {folder} holds an export or another tool's run. Leave it, {START_AGAIN}")
        is_own = not named or named.resolve().parent == folder.resolve()
        if has_work and (is_own or settings["resume_from_checkpoint"] == str(named)):
            return settings
        if has_work:
            raise UserError(f"--output_dir {folder} holds another run than {named}. Resume that one, {START_AGAIN}")
    if named and not (named / MANIFEST).exists():
        raise UserError(f"--resume_from_checkpoint {named} is not a checkpoint. Give a checkpoint-<step> folder.")
    manifest = named and read_manifest(named)
    return manifest["record"]["stages"][-1]["flags"] | {"plan": manifest["plan"]} if manifest else None


def as_begun(flags: Settings, earlier: dict[str, Any]) -> Settings:
    """A run goes on with the settings that it began with. Only a value that somebody asked for can be at odds."""
    kept, differing, defaults = {}, list[str](), list[str]()
    moved = {name: getattr(flags, name) for name in _MOVABLE if _may_have_moved(name, flags, earlier)}
    for name in (name for name in flags.taken if name in earlier and name not in _MAY_CHANGE and name not in moved):
        value, used = json.loads(json.dumps(getattr(flags, name), default=str)), earlier[name]
        kept[name] = getattr(flags, name) if value == used else used
        # A value that only now is given would be used as it is, where the default was adjusted.
        is_newly_given = name in flags.given and name not in earlier["given"] and name != "model_max_length"
        if value != used and (is_newly_given or value != earlier["unresolved"].get(name, used)):
            is_asked_for = name in flags.set_explicitly or name in earlier["given"]
            (differing if is_asked_for else defaults).append(f"--{name} is {value} but was {used}")
    if flags.script_name != earlier["script"]:
        differing.insert(0, f"script is {flags.script_name} but was {earlier['script']}")
    if differing:
        fix = f"Use those, {START_AGAIN}"
        raise UserError(f"{flags.output_dir} holds a run with other settings: {'; '.join(differing)}. {fix}")
    if defaults:
        say(f"The run keeps the defaults that it began with: {'; '.join(defaults)}.")
    return flags.having(**{name: earlier[name] for name in DECIDED} | kept | moved, chosen=flags.chosen | kept.keys())


def _may_have_moved(name: str, flags: Settings, earlier: dict[str, Any]) -> bool:
    now, then = (
        [value] if isinstance(value, str) else value or [] for value in (getattr(flags, name), earlier.get(name))
    )
    is_known = name != "teacher_model" or "teacher" in earlier["identities"]
    return bool(is_known and now and len(now) == len(then)) and all(
        a == b or Path(a).exists() for a, b in zip(now, then, strict=True)
    )


def check_same_batch(flags: Settings, earlier: dict[str, Any]) -> None:
    """If only the number of ranks changed, they share out the same rows."""
    split = ("per_device_train_batch_size", "gradient_accumulation_steps")
    size = flags.per_device_train_batch_size * flags.gradient_accumulation_steps * world_size()
    is_split_anew = flags.do_train and any(getattr(flags, name) != earlier[name] for name in split)
    if is_split_anew and size != flags.global_batch_size:
        now = f"--per_device_train_batch_size x --gradient_accumulation_steps x ranks is {size}"
        raise UserError(f"{now}, but the run's global batch is {flags.global_batch_size}. Keep that, {START_AGAIN}")


def checkpoint_to_resume(flags: Settings, folder: Path) -> Path | None:
    """The one that --resume_from_checkpoint names, the first time; otherwise the newest that is whole."""
    named = named_checkpoint(flags)
    own = [] if flags.overwrite_output_dir else on_main(lambda: list(list_checkpoints(folder).values()))
    if named and not (own and on_main(lambda: read_json(folder / "run.json")["resume_from_checkpoint"] == str(named))):
        check_whole_together(named)
        return named
    for checkpoint in reversed(own):
        try:
            check_whole_together(checkpoint)
        except UserError as error:
            warn(f"{checkpoint} is damaged, so the run goes on from what came before it. ({error})")
        else:
            return checkpoint
    return None


def adopt_checkpoint(checkpoint: Path, output: OutputFolder) -> None:
    """Bring along what a checkpoint from another directory needs: the calibrated start, the text and the log."""
    with output.drafting() as draft:
        for name in ("start", "own-text", "log.jsonl"):
            if (source := checkpoint.parent / name).exists() and not (output.path / name).exists():
                (shutil.copytree if source.is_dir() else shutil.copy)(source, draft / name)
