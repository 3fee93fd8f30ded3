"""Open a run: make every check that costs seconds before the work that costs hours."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..exports.forecast import report_exports
from ..flags.groups import ModelFlags, digest_of_script
from ..flags.resuming import check_same_batch, resumed_settings
from ..flags.settings import Settings, settings_of
from ..planning.disk import warn_if_disk_is_short
from ..reports.model import describe_input
from ..reports.results import closing_words
from ..storage.hub import Access
from ..storage.model_folder import open_model
from ..storage.run_folder import RunFolder
from ..system.compiling import set_compiling
from ..system.files import read_json
from ..system.ranks import joined, on_main, say, together, warn
from .calibrating import with_sensitive_formats
from .deciding import decide
from .own_text import with_own_text
from .provenance import check_finished, check_provenance, provenance
from .run import Run
from .sizing import disk_of, fitted
from .summary import describe_dry_run, describe_work


@joined()
def open_run(flags: ModelFlags, recipe: Any = None, *, towards: str | None = None) -> Run | None:
    """Check the flags, the model and the data, and claim the output directory. No weights are loaded yet.

    `towards` is what the script's loss trains the model towards: "labels", a "teacher", or the "original" alone.
    Returns None when there is nothing to do: after --dry_run, or when the run is already finished.
    """
    gc.collect()  # FSDP2's reference cycles would keep an earlier run's models
    asked = settings_of(flags)
    folder = asked.picked(RunFolder)
    models = [asked.model_name_or_path, asked.original_model, asked.teacher_model]
    on_main(lambda: folder.check_usable(models))
    earlier = on_main(folder.earlier_settings)
    settings = resumed_settings(asked, earlier) if earlier else asked

    script = digest_of_script(flags)
    if earlier and script and earlier["script_sha256"] not in (None, script):
        warn(
            f"{asked.script_name}.py has changed since it wrote {folder.path}, so the results there are its old text's."
        )

    if earlier and on_main(lambda: folder.is_finished):
        check_finished(settings, earlier, together(lambda: open_model(folder.output_dir, settings.picked(Access))))
        say(f"{folder.path} is already finished; --overwrite_output_dir would run it again.")
        say(closing_words(folder.path, read_json(folder.path / "metrics.json"), earlier))
        return None
    on_main(lambda: folder.refuse_losing_files(bool(earlier), files_to_read(settings)))
    if earlier:
        check_same_batch(settings, earlier)

    run = decide(asked, settings, earlier, towards, recipe)
    run.settings["script_sha256"] = script
    say(describe_work(run))
    run = fitted(run)
    _check_models(run, earlier)
    if settings.dry_run:
        say(describe_dry_run(run))
        warn_if_disk_is_short(disk_of(run), run.folder)
        return None

    with run.working():
        run = _claim_folder(run, folder, earlier)
        set_compiling(settings.torch_compile)
        run = with_own_text(run)
        is_sized = settings.target_size and run.calibration and not earlier
        return with_sensitive_formats(run) if is_sized else run


def files_to_read(flags: Settings) -> dict[str, list[str]]:
    return {"quant_cfg": [flags.quant_cfg or ""], "dataset": flags.dataset, "eval_dataset": flags.eval_dataset}


def _check_models(run: Run, earlier: dict[str, Any] | None) -> None:
    """Fetch and check the weights' files, and say what will become of them. A dry run fetches nothing."""
    models = [model for model in (run.input, run.original, run.teacher) if model]
    at_hand = [model for model in models if not (run.flags.dry_run and model.revision)]
    for model in at_hand:
        model.check_files_together()
    if len(at_hand) == len(models):
        on_main(lambda: check_provenance(run, earlier))
    has_weights = any(model is run.input for model in at_hand)
    for line in on_main(lambda: describe_input(run.input, run.plan, run.layers_keeping_codes, has_weights)):
        say(line)
    on_main(lambda: report_exports(run.input, run.plan, run.flags.dry_run))


def _claim_folder(run: Run, folder: RunFolder, earlier: dict[str, Any] | None) -> Run:
    checkpoint = folder.checkpoint_to_resume() if earlier else None
    run = replace(run, settings=run.settings | on_main(lambda: provenance(run)), checkpoint=checkpoint)

    def prepare() -> None:
        if folder.overwrite_output_dir or not earlier:
            run.output.remove("*")
            if not Path(run.input.name).is_relative_to(run.folder.resolve()):
                folder.remove_earlier_stages()
        elif not earlier["plan"]:
            say("The run stopped while calibrating, and stored no plan. So calibration starts again.")
            run.output.remove("start/*")
        run.write_settings()
        if checkpoint:
            folder.adopt(checkpoint)
        warn_if_disk_is_short(disk_of(run), run.folder)

    on_main(prepare)
    return run
