"""The Run: everything that is decided about a run before any weights load."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..calibration.options import Calibration
from ..data.chat import plain_template
from ..data.selection import Data
from ..flags.settings import Settings
from ..model.architecture import find_blocks
from ..quant.plan import Plan
from ..reports.model import describe_plan
from ..storage.model_folder import ModelFolder
from ..storage.output_folder import OutputFolder
from ..system.device import deterministic
from ..system.files import FORMAT_VERSION, holding, json_text, write_text
from ..training.loop import Training


@dataclass(frozen=True)
class Run:
    flags: Settings
    recipe: Any  # what `recipe_stages` gave with these flags. It is kept for the script, and nothing here reads it
    input: ModelFolder
    original: ModelFolder  # the unquantized model that the chain of stages started from
    teacher: ModelFolder | None
    plan: Plan  # a loaded model's own plan also has what calibration found out
    data: Data
    calibration: Calibration | None
    training: Training
    settings: dict[str, Any]  # run.json, without the plan
    checkpoint: Path | None = None  # to resume from
    fine_tuned: ModelFolder | None = None  # what is calibrated in place of the input, after --quantize_after
    sampled_states: Sequence[Path] = ()  # folders with the original's hidden states on the text that it wrote
    metrics: dict[str, Any] = field(default_factory=lambda: {"steps": 0})  # the one thing that the run adds to

    @property
    def folder(self) -> Path:
        return Path(self.flags.output_dir)

    @property
    def output(self) -> OutputFolder:
        return OutputFolder(self.folder, self.flags.cache_dir)

    @property
    def start_folder(self) -> Path:
        """The folder of the calibrated weights, from which training starts."""
        return self.folder / "start"

    @property
    def steps(self) -> int:
        return self.training.steps

    @property
    def config(self) -> Any:
        return self.input.config_under(self.plan)

    @cached_property
    def watched(self) -> list[str]:
        """The modules whose outputs --block_loss_weight compares."""
        if not (self.teacher and self.flags.block_loss_weight):
            return []
        stack, blocks = find_blocks(self.input.skeleton)
        return self.flags.distill_modules or [f"{stack}.{index}" for index in range(len(blocks))]

    @property
    def layers_keeping_codes(self) -> list[str]:
        """The layers that keep the codes and scales that the input was published with."""
        if not (self.calibration and self.calibration.moves_only_codes):
            return []
        return self.input.already_on_their_grid(self.plan)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Hold the output directory, and apply --full_determinism for this work alone: the process may go on."""
        with holding(self.folder), deterministic() if self.flags.full_determinism else nullcontext():
            yield

    def describe(self, plan: Plan) -> str:
        pruning = self.calibration if self.calibration and self.calibration.sparsity else self.training.masks
        how = f"pruned by {self.flags.prune_algorithm} to {pruning.sparsity}"
        pruned = {name: how for name in plan.masks if name in pruning.prune_layers}
        return describe_plan(self.input, plan, self.calibration.algorithm if self.calibration else None, pruned)

    def save_config_and_tokenizer(self, folder: Path) -> None:
        """Copy the input's. A model that learns conversations and has no template gets the one that was used."""
        self.input.save_config_and_tokenizer(folder, self.config)
        if self.flags.do_train and self.data.has_plain_turns:
            write_text(folder / "chat_template.jinja", plain_template(self.input.tokenizer))

    def write_settings(self) -> None:
        self.output.write_text("run.json", json_text(self.settings | {"plan": asdict(self.plan)}))

    def record(self) -> dict[str, Any]:
        """Return nanoqat.json, but for what only the saved weights tell."""
        earlier, identities = self.input.record, self.settings["identities"]
        record = {"format_version": FORMAT_VERSION, "dtype": earlier["dtype"], "quant_cfg": self.plan.quant_cfg}
        if self.flags.original_model:
            record |= {"original_model": self.original.name, "revision": self.original.revision}
        else:
            record |= {"original_model": earlier["original_model"], "revision": earlier["revision"]}
        as_recorded = earlier["original_identity"] if earlier["stages"] else identities["input"]
        record["original_identity"] = identities.get("original", as_recorded)
        record["stages"] = [*earlier["stages"], {"script": self.settings["script"], "flags": self.settings}]
        return record
