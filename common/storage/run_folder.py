"""A run's output directory: what an earlier run left there, whether this one may use it, and where it goes on from."""

import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..system.errors import UserError
from ..system.files import FORMAT_VERSION, json_text, read_json
from ..system.ranks import on_main, warn
from . import migration
from .checkpoint_files import MANIFEST, check_whole_together, list_checkpoints, read_manifest
from .output_folder import OF_A_MODEL, OutputFolder

START_AGAIN = "or start again with another --output_dir or with --overwrite_output_dir."
# What a run writes or reads in its directory, as globs.
_OF_A_RUN = [*OF_A_MODEL, "run.json", "nanoqat.json", "metrics.json", "log.jsonl", "report.png", "formats.yaml"]
_OF_A_RUN += ["recipe/recipe.yaml", "own-text/*.jsonl", "start/plan.json", "quantization/*.json"]
_OF_A_RUN += ["weights", "quantization", "masks", "start"]
_OF_A_RUN += ["weights/*.safetensors", "quantization/*.safetensors", "masks/*.safetensors", "start/*.safetensors"]


@dataclass(frozen=True)
class RunFolder:
    """Each field means what the flag of its name means."""

    output_dir: str
    overwrite_output_dir: bool
    resume_from_checkpoint: str | None
    cache_dir: str | None

    @property
    def path(self) -> Path:
        return Path(self.output_dir)

    @property
    def files(self) -> OutputFolder:
        return OutputFolder(self.path, self.cache_dir)

    @property
    def is_finished(self) -> bool:
        return (self.path / "nanoqat.json").exists() and not self.overwrite_output_dir

    @property
    def named_checkpoint(self) -> Path | None:
        """Return the one that the flag names. As in transformers, `true` means the newest, which is the default."""
        name = self.resume_from_checkpoint or "true"
        return None if name.lower() in ("true", "latest") else Path(name)

    def check_usable(self, models: list[str | None], may_hold_earlier_stages: bool = True) -> None:
        """Refuse a directory that holds one of these models, unless that is an earlier stage of the same chain."""
        if may_hold_earlier_stages:
            models = [name for name in models if name and Path(name).parent != self.path / "stages"]
        self.files.check_usable(models, self.overwrite_output_dir)

    def earlier_settings(self) -> dict[str, Any] | None:
        """Return the run.json that this command has to agree with. A run that left no work behind binds no one."""
        folder, named = self.path, self.named_checkpoint
        if named and self.overwrite_output_dir and named.resolve().is_relative_to(folder.resolve()):
            raise UserError(f"--overwrite_output_dir would delete --resume_from_checkpoint {named}. Leave one out.")
        if (folder / "run.json").exists() and not self.overwrite_output_dir:
            settings = migration.read_settings(folder / "run.json")
            if "unresolved" not in settings:
                raise UserError(f"--output_dir {folder} holds an export or another tool's run. Leave it, {START_AGAIN}")
            if any(any(folder.glob(work)) for work in ("nanoqat.json", "checkpoint-*", "start/*.safetensors")):
                is_own = not named or named.resolve().parent == folder.resolve()
                if is_own or settings["resume_from_checkpoint"] == str(named):
                    return settings
                raise UserError(f"--output_dir {folder} holds another run than {named}. Resume that one, {START_AGAIN}")
        if not named:
            return None
        if not (named / MANIFEST).exists():
            raise UserError(f"--resume_from_checkpoint {named} is not a checkpoint. Give a checkpoint-<step> folder.")
        manifest = read_manifest(named)
        return {"plan": manifest["plan"]} | manifest["record"]["stages"][-1]["flags"]

    def refuse_losing_files(self, is_resumed: bool, inputs: dict[str, list[str]]) -> None:
        """Refuse if a user's file is in the way, or if starting anew would remove one of these flags' files."""
        self.files.refuse_foreign(_OF_A_RUN if is_resumed else [*_OF_A_RUN, "checkpoint-[0-9]*/*.json"])
        if is_resumed and not self.overwrite_output_dir:
            return
        for flag, names in inputs.items():
            for name in filter(self.files.would_remove, names):
                problem = f"--{flag} {name} belongs to the run in {self.path}, and would be removed with it."
                raise UserError(f"{problem} Copy it elsewhere, or choose another --output_dir.")

    def checkpoint_to_resume(self) -> Path | None:
        """Return the named checkpoint the first time, and otherwise the newest that is whole. Every rank must ask."""
        named = self.named_checkpoint
        own = [] if self.overwrite_output_dir else on_main(lambda: list(list_checkpoints(self.path).values()))
        was_named_before = own and on_main(lambda: read_json(self.path / "run.json")["resume_from_checkpoint"]) == str(
            named
        )
        if named and not was_named_before:
            check_whole_together(named)
            return named
        for checkpoint in reversed(own):
            try:
                check_whole_together(checkpoint)
                return checkpoint
            except UserError as error:
                warn(f"{checkpoint} is damaged, so the run goes on from what came before it. ({error})")
        return None

    def adopt(self, checkpoint: Path) -> None:
        """Bring along what a checkpoint from another directory needs: the calibrated start, the text and the log."""
        with self.files.drafting() as draft:
            for name in ("start", "own-text", "log.jsonl"):
                source = checkpoint.parent / name
                if source.exists() and not (self.path / name).exists():
                    (shutil.copytree if source.is_dir() else shutil.copy)(source, draft / name)

    def mark_unfinished(self) -> None:
        """Claim the directory for a chain of runs, whose last one will write there."""
        if not (self.path / "run.json").exists():
            self.files.write_text("run.json", json_text({"format_version": FORMAT_VERSION, "unresolved": {}}))

    def remove_earlier_stages(self) -> None:
        """Remove what the earlier runs of a chain wrote below this directory."""
        for folder in self.path.glob("stages/[0-9]*"):
            if not (folder.is_symlink() or folder.parent.is_symlink()):
                replace(self.files, path=folder).remove("*")
            with suppress(OSError):
                folder.rmdir()
                folder.parent.rmdir()
