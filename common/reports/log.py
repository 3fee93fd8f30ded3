"""Write log.jsonl, and show its lines on the screen, in TensorBoard or in Weights & Biases.

A line has each term of a step's loss, or an evaluation, with `eval_<name>/kl` for several data sets. `perplexity` and
`step_loss` are the labels' alone, and `distill_step_loss` is the teacher's weighted terms. What is not finite is null.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..storage.output_folder import OutputFolder
from ..system.files import strict_json
from ..system.ranks import is_main, on_main, say


def read_log(folder: Path) -> list[dict[str, Any]]:
    lines = []
    with suppress(FileNotFoundError):
        for line in (folder / "log.jsonl").read_text().splitlines():
            with suppress(ValueError):  # a kill can tear the last line
                lines.append(json.loads(line))
    return lines


class Log:
    def __init__(self, output: OutputFolder, report_to: list[str], settings: dict[str, Any], keep_until: int) -> None:
        """Open the log, and drop its lines after step `keep_until`, since those steps will be taken again."""
        folder = output.path
        self.path = folder / "log.jsonl"
        self.is_fine_tune = settings["towards"] == "labels"
        self.board: Any = None
        self.wandb: Any = None
        kept = (json.dumps(line) + "\n" for line in read_log(folder) if line["step"] <= keep_until)
        on_main(lambda: output.write_text(self.path.name, "".join(kept)))
        if is_main() and "tensorboard" in report_to:
            from torch.utils.tensorboard import SummaryWriter

            earlier_files = set(folder.glob("tensorboard/*"))
            self.board = SummaryWriter(folder / "tensorboard", purge_step=keep_until + 1)
            output.add(set(folder.glob("tensorboard/*")) - earlier_files)
        if is_main() and "wandb" in report_to:
            import wandb

            run_id = hashlib.sha256(f"{folder.resolve()} {settings['started']}".encode()).hexdigest()[:16]
            self.wandb = wandb.init(config=settings, id=run_id, resume="allow", dir=folder, name=folder.name)

    def write(self, step: int, values: dict[str, float]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(strict_json({"step": step, **values})) + "\n")
        # A fine-tune is meant to leave the original, and its distance from that would look like a failure.
        shown = [name for name in values if not (self.is_fine_tune and name.endswith(("kl", "kl_p99", "agreement")))]
        say(f"step {step}: " + ", ".join(f"{name} {values[name]:.5g}" for name in shown))
        if self.board:
            for name, value in values.items():
                self.board.add_scalar(name, value, step)
            self.board.flush()
        if self.wandb:
            self.wandb.log(values, step=step)

    def close(self) -> None:
        if self.board:
            self.board.close()
        if self.wandb:
            self.wandb.finish()
