"""Everything that is decided about a run before any weights load."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..calibration.options import Calibration
from ..data.selection import Data
from ..model.architecture import find_blocks
from ..quant.plan import Plan
from ..schemes.modifiers import StageRecipe
from ..storage.model_folder import ModelFolder
from ..storage.output_folder import OutputFolder
from ..system.device import deterministic
from ..system.files import FORMAT_VERSION, holding
from ..training.loop import Training
from .flags import Settings
from .layer_plan import config_under


@dataclass(frozen=True)
class Run:
    flags: Settings
    recipe: StageRecipe  # what a recipe says beyond flags
    input: ModelFolder
    original: ModelFolder
    teacher: ModelFolder | None
    plan: Plan  # a loaded model's own plan also has what calibration found out
    data: Data
    calibration: Calibration | None
    training: Training
    settings: dict[str, Any]  # run.json
    checkpoint: Path | None = None  # to resume from
    metrics: dict[str, Any] = field(default_factory=lambda: {"steps": 0})  # the one thing that the run adds to

    @property
    def folder(self) -> Path:
        return Path(self.flags.output_dir)

    @property
    def output(self) -> OutputFolder:
        return OutputFolder(self.folder, self.flags.cache_dir)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Hold the output directory, and apply --full_determinism for this work alone: the process may go on."""
        with holding(self.folder), deterministic() if self.flags.full_determinism else nullcontext():
            yield

    @property
    def start_folder(self) -> Path:
        """The calibrated weights, from which training starts."""
        return self.folder / "start"

    @property
    def steps(self) -> int:
        return self.training.steps

    @cached_property
    def watched(self) -> list[str]:
        """The modules whose outputs --block_loss_weight compares."""
        if not (self.teacher and self.flags.block_loss_weight):
            return []
        stack, blocks = find_blocks(self.input.skeleton)
        return self.recipe.distill_modules or [f"{stack}.{index}" for index in range(len(blocks))]

    @property
    def config(self) -> Any:
        return config_under(self.plan, self.input)

    @property
    def layers_with_codes(self) -> list[str]:
        """Those that keep the codes and scales that the input was published with."""
        if not (self.calibration and self.calibration.moves_only_codes):
            return []
        return self.input.already_on_their_grid(self.plan)

    def record(self) -> dict[str, Any]:
        """nanoqat.json, but for the hash of the codes."""
        moved = {"original_model": self.original.name, "revision": self.original.revision}
        stages = [*self.input.record["stages"], {"script": self.settings["script"], "flags": self.settings}]
        kept = {key: self.input.record[key] for key in (*moved, "dtype")} | (moved if self.flags.original_model else {})
        identities = self.settings["identities"]
        unopened = self.input.record["original_identity"] if self.input.record["stages"] else identities["input"]
        kept["original_identity"] = identities.get("original", unopened)
        return {"format_version": FORMAT_VERSION, **kept, "quant_cfg": self.plan.quant_cfg, "stages": stages}
