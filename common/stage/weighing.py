"""For --target_size: find out how much each layer's errors matter."""

from contextlib import suppress
from dataclasses import replace

from ..calibration.options import Calibration
from ..calibration.sensitivity import layer_sensitivities
from ..model.batch import Document, batches_of_a_step
from ..model.sharding import LoadOptions, TrainOptions, load_sharded
from ..quant.plan import Plan
from ..storage.hub import empty_model
from ..system.ranks import (
    on_main,
    rank,
    say,
    waiting_at_most,
    world_size,
)
from ..training.steady_codes import away_from_edges
from .calibrating import calibration_rows, starting_weights, write_blocks
from .models import load_frozen
from .run import Run

_ROWS_TO_WEIGH = 64


def weigh_layers(run: Run, low: Plan) -> dict[str, float]:
    """Each layer's share of the KL, once a quick calibration has put the whole model into the formats of `low`."""
    flags = run.flags.having(
        output_dir=str(run.folder / "weighing"), calib_size=min(run.flags.calib_size, _ROWS_TO_WEIGH)
    )
    how = Calibration("gptq", dampening=flags.dampening)
    probe = replace(
        run, flags=flags, plan=replace(low, masks=[], inputs={}, kv={}, packed=False, adapter=None), calibration=how
    )
    say("To weigh the layers for --target_size, the model is first calibrated quickly in low formats.")
    with waiting_at_most(flags.ddp_timeout):
        on_main(lambda: _discard(probe))
        write_blocks(probe, how)
        read, trained = (
            away_from_edges(starting_weights(probe, probe.plan), probe.plan),
            TrainOptions(False, bool(flags.gradient_checkpointing), 0),
        )
        model = load_sharded(
            empty_model(probe.config, run.input.access), probe.plan, read, flags.picked(LoadOptions), trained
        )
        rows = [[Document(ids, ids)] for ids in calibration_rows(probe, unseen=True)]
        rows += rows[:1] * (-len(rows) % world_size())  # every rank takes part in every pass
        batches = batches_of_a_step([[row] for row in rows[rank() :: world_size()]], 0)
        shares = layer_sensitivities(model, load_frozen(run.input, flags), run.input.read, batches)
        on_main(lambda: _discard(probe))
        return on_main(lambda: shares)


def _discard(probe: Run) -> None:
    probe.output.remove("*")
    with suppress(OSError):
        probe.folder.rmdir()
