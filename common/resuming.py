"""What an output directory already holds, and whether this command may go on with it."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from .checkpoint_files import MANIFEST, check_whole, list_checkpoints
from .errors import UserError
from .flags import AllFlags
from .folders import read_json, remove
from .process import on_main, rank, together, warn, world_size

# These change how a run is carried out or watched, and not what it computes.
_MAY_CHANGE = {
    *("output_dir", "overwrite_output_dir", "original_model", "cache_dir", "dry_run", "resume_from_checkpoint"),
    *("logging_steps", "eval_steps", "save_steps", "save_minutes", "save_total_limit", "report_to"),
    *("torch_compile", "gradient_checkpointing", "full_determinism", "shard_size", "cpu_offload", "encoding"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "per_device_eval_batch_size"),
}
_START_AGAIN = "or start again with another --output_dir or with --overwrite_output_dir."
_RESULTS = [  # the mark of a finished stage goes first
    *("nanoqat.json", "export.json", "checkpoint-*", "start", "own-text", "stages", "*.partial"),
    *("model*.safetensors*", "quantization", "masks", "adapter_model", "recipe", "chat_template.jinja"),
    *("metrics.json", "log.jsonl", "report.png", "tensorboard"),
]


def named_checkpoint(flags: AllFlags) -> Path | None:
    """As in transformers, `true` means the newest, which is what happens anyway."""
    if (flags.resume_from_checkpoint or "true").lower() in ("true", "latest"):
        return None
    return Path(flags.resume_from_checkpoint or "")


def earlier_settings(flags: AllFlags) -> dict[str, Any] | None:
    """The run.json that this command has to agree with. A run that left nothing behind binds no one."""
    folder, named = Path(flags.output_dir), named_checkpoint(flags)
    if named and flags.overwrite_output_dir and named.resolve().is_relative_to(folder.resolve()):
        raise UserError(f"--overwrite_output_dir would delete --resume_from_checkpoint {named}. Leave one out.")
    has_work = any(any(folder.glob(pattern)) for pattern in ("nanoqat.json", "checkpoint-*", "start/*.safetensors"))
    if (folder / "run.json").exists() and not flags.overwrite_output_dir:
        settings = read_json(folder / "run.json")
        if "unresolved" not in settings:
            raise UserError(f"--output_dir {folder} holds an export or another tool's run. Leave it, {_START_AGAIN}")
        if has_work and (
            not named or named.resolve().parent == folder.resolve() or settings["resume_from_checkpoint"] == str(named)
        ):
            return settings
        if has_work:
            raise UserError(f"--output_dir {folder} holds another run than {named}. Resume that one, {_START_AGAIN}")
    if named and not (named / MANIFEST).exists():
        raise UserError(f"--resume_from_checkpoint {named} is not a checkpoint. Give a checkpoint-<step> folder.")
    return read_json(named / MANIFEST)["record"]["stages"][-1]["flags"] if named else None


def keep_earlier_defaults(flags: AllFlags, asked: dict[str, Any], earlier: dict[str, Any]) -> None:
    """A run goes on with the defaults that it began with, though a later release may have others."""
    for name in {"calib_algorithm", "learning_rate", "scale_learning_rate"} & asked.keys() & earlier.keys():
        if name in flags.given:  # it will be used as it is, so it must be what the run used
            earlier["unresolved"].pop(name, None)
        elif name not in earlier["given"]:
            setattr(flags, name, earlier[name])
            asked[name] = earlier["unresolved"].get(name, earlier[name])


def check_same_flags(asked: dict[str, Any], earlier: dict[str, Any], folder: Path) -> None:
    """`asked` is the script's name and its flags as given. Either those or their resolved values must match."""
    differing = [
        f"{'' if name == 'script' else '--'}{name} is {value} but was {earlier[name]}"
        for name, value in asked.items()
        if name in earlier and name not in _MAY_CHANGE
        if value not in (earlier[name], earlier["unresolved"].get(name, earlier[name]))
    ]
    if differing:
        raise UserError(f"{folder} holds a run with other settings: {'; '.join(differing)}. Use those, {_START_AGAIN}")


def global_batch_size(flags: AllFlags, earlier: dict[str, Any] | None) -> int:
    """A resume keeps the run's. If only the number of ranks changed, they share out the same rows."""
    split = ("per_device_train_batch_size", "gradient_accumulation_steps")
    size = flags.per_device_train_batch_size * flags.gradient_accumulation_steps * world_size()
    if not earlier or not flags.do_train:
        return size
    if size != earlier["global_batch_size"] and any(getattr(flags, name) != earlier[name] for name in split):
        raise UserError(
            f"--per_device_train_batch_size x --gradient_accumulation_steps x ranks is {size}, but the run's global "
            f"batch is {earlier['global_batch_size']}. Keep the product, {_START_AGAIN}"
        )
    return earlier["global_batch_size"]


def check_same_inputs(settings: dict[str, Any], earlier: dict[str, Any]) -> None:
    what = {
        "data_fingerprint": "The contents of --dataset or --eval_dataset",
        "plan_fingerprint": "The layers and formats that --quant_cfg, --recipe and the input model give",
        "input_fingerprint": "The weights of --model_name_or_path",
    }
    for key, subject in what.items():
        if settings[key] != earlier[key]:
            raise UserError(f"{subject} have changed since the run began. Restore them, {_START_AGAIN}")


def checkpoint_to_resume(flags: AllFlags, folder: Path) -> Path | None:
    """The one that --resume_from_checkpoint names, the first time; otherwise the newest that is whole."""
    named = named_checkpoint(flags)
    own = [] if flags.overwrite_output_dir else on_main(lambda: list(list_checkpoints(folder).values()))
    if named and not (own and on_main(lambda: read_json(folder / "run.json")["resume_from_checkpoint"] == str(named))):
        together(partial(check_whole, named, rank(), world_size()))
        return named
    for checkpoint in reversed(own):
        try:
            together(partial(check_whole, checkpoint, rank(), world_size()))
        except UserError as error:
            warn(f"{checkpoint} is damaged, so the run goes on from what came before it. ({error})")
        else:
            return checkpoint
    return None


def clear(folder: Path, keep: str = "") -> None:
    """Remove what a run of ours writes, except a folder that holds `keep`, and leave anything else."""
    remove(folder, *(name for name in _RESULTS if not Path(keep).resolve().is_relative_to(folder.resolve() / name)))


def adopt(checkpoint: Path, folder: Path) -> None:
    """Bring along what a checkpoint from another directory needs: the calibrated start, the text and the log."""
    for name in ("start", "own-text"):
        if (checkpoint.parent / name).is_dir() and not (folder / name).exists():
            shutil.copytree(checkpoint.parent / name, folder / "adopted.partial", dirs_exist_ok=True)
            (folder / "adopted.partial").replace(folder / name)
    if (checkpoint.parent / "log.jsonl").exists() and not (folder / "log.jsonl").exists():
        shutil.copy(checkpoint.parent / "log.jsonl", folder)
