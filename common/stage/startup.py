"""Open a run, or one for each stage of a recipe: make every check that costs seconds before work that costs hours."""

import gc
import json
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, cast

import yaml

from ..data.selection import Data, Documents, describe_document
from ..quant.plan import Plan
from ..schemes.budget import squared_error, with_formats
from ..schemes.modifiers import StageRecipe, settings_from
from ..schemes.recipe_fields import ModelNames
from ..schemes.recipes import read_recipe
from ..schemes.rules import Scheme
from ..storage.hub import Access
from ..storage.model_folder import ModelFolder, open_model, open_original
from ..storage.output_folder import OF_A_MODEL, OutputFolder
from ..storage.stage_files import plan_from_json
from ..system.compiling import set_compiling
from ..system.errors import UserError
from ..system.files import FORMAT_VERSION, holding, json_text, lock, read_json
from ..system.ranks import joined, on_main, say, together
from . import resuming
from .flags import DECIDED, ModelFlags, Settings, output_dir_of
from .layer_plan import layers_to_prune, layers_with_zeros, make_plan
from .notices import describe_formats, describe_input
from .own_text import own_text_files
from .provenance import check_finished, check_provenance, provenance, read_data
from .report import closing_words, describe_plan, describe_start, describe_work
from .run import Run
from .settings import (
    as_asked,
    calibration_for,
    calibration_tokens,
    for_compression,
    for_model,
    is_gradual,
    training_for,
    with_own_text_share,
    with_rate_in_cells,
)
from .sizing import describe_needs, warn_if_disk_is_short
from .target_size import budget_for
from .weighing import weigh_layers

# What a run writes or reads in its directory, as globs.
_OF_A_RUN = [*OF_A_MODEL, "run.json", "nanoqat.json", "metrics.json", "log.jsonl", "report.png", "formats.yaml"]
_OF_A_RUN += ["recipe/recipe.yaml", "own-text/*.jsonl", "start/plan.json", "quantization/*.json"]
_OF_A_RUN += [
    f"{name}{inside}" for name in ("weights", "quantization", "masks", "start") for inside in ("", "/*.safetensors")
]
_FILES_TO_READ = ("quant_cfg", "dataset", "eval_dataset")
_FOR_THE_RECIPE_ALONE = ("sparsity", "prune_algorithm", "prune_steps", "quant_cfg", "ignore", "group_size")


@joined()
def open_run(script_flags: ModelFlags, recipe: StageRecipe | None = None) -> Run | None:
    """Returns None when there is nothing to do: after --dry_run, or when the run is already finished."""
    gc.collect()  # FSDP2's reference cycles would keep an earlier stage's models
    recipe = recipe or StageRecipe()
    asked = as_asked(script_flags, recipe)
    folder, inputs = Path(asked.output_dir), (asked.model_name_or_path, asked.original_model, asked.teacher_model)
    output = OutputFolder(folder, asked.cache_dir)
    if not (asked.recipe and Path(asked.model_name_or_path).parent == folder / "stages"):  # a recipe's own stages
        on_main(lambda: output.check_usable(inputs, asked.overwrite_output_dir))
    earlier = on_main(lambda: resuming.earlier_settings(asked))
    flags = resuming.as_begun(asked, earlier) if earlier else asked
    if earlier and on_main((folder / "nanoqat.json").exists) and not flags.overwrite_output_dir:
        check_finished(flags, earlier, together(lambda: open_model(flags.output_dir, flags.picked(Access))))
        say(f"{folder} is already finished; --overwrite_output_dir would run it again.")
        say(closing_words(folder, read_json(folder / "metrics.json")))
        return None
    on_main(lambda: output.refuse_foreign(_OF_A_RUN if earlier else [*_OF_A_RUN, "checkpoint-[0-9]*/*.json"]))
    if flags.overwrite_output_dir or not earlier:
        on_main(lambda: _refuse_removing_inputs(output, flags, _FILES_TO_READ))
    if earlier:
        resuming.check_same_batch(flags, earlier)

    run = _decide(flags, recipe, asked, earlier)
    reads_rows = flags.do_eval or flags.target_size or (run.calibration and run.calibration.reads_data(run.plan))
    writes_text = not flags.dataset and (flags.do_train or bool(reads_rows and not flags.eval_dataset))
    say(describe_work(run, writes_text))
    models = [model for model in (run.input, run.original, run.teacher) if model]
    at_hand = [model for model in models if not (flags.dry_run and model.revision)]  # a dry run fetches no weights
    for model in at_hand:
        model.check_files_together()
    if len(at_hand) == len(models):
        on_main(lambda: check_provenance(run, earlier))
    if notices := on_main(lambda: describe_input(run) + describe_formats(run)):
        say("\n".join(notices))
    if flags.dry_run:
        if documents := run.data.for_calibration:
            say(f"\nThe first row:\n{describe_document(documents[0], run.input.tokenizer)}\n")
        say(describe_needs(run))
        warn_if_disk_is_short(run)
        say("That was --dry_run: no weights were loaded, and nothing was written to --output_dir.")
        return None

    with run.working():
        run = _claim_folder(run, earlier)
        set_compiling(flags.torch_compile)
        run = replace(run, data=_with_own_text(run)) if writes_text or run.flags.own_text_share else run
        return _with_weighed_formats(run) if flags.target_size and run.calibration and not earlier else run


def _refuse_removing_inputs(output: OutputFolder, flags: Any, names: tuple[str, ...]) -> None:
    for name in names:
        values = getattr(flags, name)
        for value in filter(None, values if isinstance(values, list) else [values]):
            if output.would_remove(value):
                problem = f"--{name} {value} belongs to the run in {output.path}, and would be removed with it."
                raise UserError(f"{problem} Copy it elsewhere, or choose another --output_dir.")


def _write_settings(run: Run) -> None:
    run.output.write_text("run.json", json_text(run.settings | {"plan": asdict(run.plan)}))


def _with_weighed_formats(run: Run) -> Run:
    pruned = layers_to_prune(run.flags, run.recipe, run.input)
    budget = budget_for(run.flags, run.input, pruned + run.plan.masks_from_zeros)
    low = with_formats(budget.plan, budget.low_formats())
    rules = budget.rules(
        {name: share / squared_error(low.weights[name]) for name, share in weigh_layers(run, low).items()}
    )
    gc.collect()  # of the two models that weighed them
    flags = run.flags.having(sized_rules=rules)
    plan, _ = make_plan(flags, run.input, pruned, run.plan.masks_from_zeros)
    settings = run.settings | {"sized_rules": rules}
    run = replace(run, flags=flags, plan=plan, settings=settings)
    on_main(lambda: _write_settings(run))
    on_main(lambda: run.output.write_text("formats.yaml", yaml.safe_dump(rules, sort_keys=False)))
    say(f"{describe_plan(run, plan)}\nThat choice is in {run.folder / 'formats.yaml'}, which --quant_cfg takes.")
    return run


def _with_own_text(run: Run) -> Data:
    flags = run.flags

    def documents_in(file: str) -> Documents:
        plain = Settings(dataset=[file], do_eval=False, model_max_length=flags.own_length, cache_dir=flags.cache_dir)
        return read_data(plain, run.input).train

    if flags.dataset:
        tokens = int(run.data.train.lengths.sum()) if run.teacher else calibration_tokens(flags, run.data)
        files = own_text_files(run, {"train": min(flags.own_rows_beside(tokens), flags.own_text_size[0])})
        return replace(run.data, own=documents_in(files["train"]))
    # A solver fits its own rows much better than others, so they have little left to teach.
    is_apart = run.steps and run.calibration and run.calibration.solves_codes
    is_apart = is_apart and not on_main((run.start_folder / "plan.json").exists)
    to_calibrate = min(flags.calib_size, flags.own_rows["train"]) if is_apart else 0
    files = own_text_files(run, flags.own_rows | {"calibration": to_calibrate})
    to_score = [files["eval"]] if "eval" in files else flags.eval_dataset
    data = read_data(flags.having(dataset=[files["train"]], eval_dataset=to_score), run.input)
    return replace(data, calibration=documents_in(files["calibration"])) if to_calibrate else data


def _decide(flags: Settings, recipe: StageRecipe, asked: Settings, earlier: dict[str, Any] | None) -> Run:
    # A resume reads the revision that the run began with, whatever the hub has now.
    access, revision = flags.picked(Access), earlier["input_revision"] if earlier else None
    model = together(lambda: open_model(flags.model_name_or_path, access, revision=revision))
    say(describe_start(asked, model))
    flags = for_model(flags, model)
    pruned = layers_to_prune(flags, recipe, model)

    def new_plan(with_zeros: list[str]) -> tuple[Settings, Plan, Scheme | None]:
        sized = flags
        if flags.target_size and flags.quant_cfg and not earlier:  # for now, as if every weight mattered alike
            budget = budget_for(flags, model, pruned + with_zeros)
            sized = flags.having(sized_rules=budget.rules(budget.counts))
        return sized, *make_plan(sized, model, pruned, with_zeros)

    if is_planned := bool(earlier and earlier["plan"]):
        plan, scheme = plan_from_json(cast(dict, earlier)["plan"]), None
        pruned = [name for name in pruned if name in plan.masks]
    else:
        flags, plan, scheme = new_plan([])
    original, teacher = together(
        partial(_open_original_and_teacher, flags, model, earlier and earlier["teacher_revision"])
    )
    data = read_data(flags, model)
    if not is_planned and (with_zeros := layers_with_zeros(flags, recipe, model)):  # late, since it needs the weights
        flags, plan, scheme = new_plan(with_zeros)
    flags = for_compression(flags, model, plan, scheme, is_gradual(flags, recipe), data)

    calibration = calibration_for(flags, recipe, model, pruned, plan)
    flags = with_own_text_share(flags, data, calibration, plan)
    training = training_for(flags, recipe, data, plan, pruned)
    flags = with_rate_in_cells(flags, model, plan, training, teacher is original)

    used = {"script": flags.script_name} | {name: getattr(flags, name) for name in flags.taken}
    settings = used | {
        "format_version": FORMAT_VERSION,
        "given": [name for name in flags.taken if name in flags.given],
        "unresolved": {name: getattr(asked, name) for name in flags.taken if getattr(asked, name) != used[name]},
        **{name: getattr(flags, name) for name in DECIDED},
        "resume_from_checkpoint": flags.resume_from_checkpoint and str(Path(flags.resume_from_checkpoint)),
        "started": earlier["started"] if earlier else on_main(lambda: datetime.now(UTC).isoformat(timespec="seconds")),
        "input_revision": model.revision,
        "teacher_revision": teacher and teacher.revision,
    }
    return Run(flags, recipe, model, original, teacher, plan, data, calibration, training, settings)


def _open_original_and_teacher(
    flags: Settings, model: ModelFolder, revision: Any
) -> tuple[ModelFolder, ModelFolder | None]:
    has_data = flags.dataset or (flags.eval_dataset and not flags.do_train)
    needs_original = flags.do_eval or flags.teacher_model == "self" or flags.original_model or not has_data
    original = open_original(model, flags.original_model) if needs_original else model
    if not (flags.teacher_model and flags.do_train):
        return original, None
    is_self = flags.teacher_model == "self"
    teacher = original if is_self else open_model(flags.teacher_model, model.access, "--teacher_model", revision)
    ours, theirs = model.tokenizer.get_vocab(), teacher.tokenizer.get_vocab()
    if ours != theirs:
        token = min(set(ours.items()) ^ set(theirs.items()), key=lambda item: item[::-1])[0]
        raise UserError(
            f"--teacher_model {teacher.name} has another tokenizer than {model.name} ({token!r} is id "
            f"{theirs.get(token)} there and {ours.get(token)} here). Choose a teacher with the same tokenizer."
        )
    if flags.block_loss_weight and model.projections != teacher.projections:
        problem = f"--block_loss_weight compares blocks one by one, and those of {teacher.name} differ"
        raise UserError(f"{problem} from the student's in number or width. Set it to 0, or use --teacher_model self.")
    return original, original if teacher.name == original.name else teacher


def _claim_folder(run: Run, earlier: dict[str, Any] | None) -> Run:
    checkpoint = resuming.checkpoint_to_resume(run.flags, run.folder) if earlier else None
    run = replace(run, settings=run.settings | on_main(lambda: provenance(run)), checkpoint=checkpoint)

    def prepare() -> None:
        if run.flags.overwrite_output_dir or not earlier:
            run.output.remove("*")
            if not Path(run.input.name).is_relative_to(run.folder.resolve()):
                _remove_stages(run.output)
        elif not earlier["plan"]:
            say("The run stopped while calibrating, and stored no plan. So calibration starts again.")
            run.output.remove("start/*")
        _write_settings(run)
        if checkpoint:
            resuming.adopt_checkpoint(checkpoint, run.output)
        warn_if_disk_is_short(run)

    on_main(prepare)
    return run


def recipe_stages(flags: Any) -> Iterator[tuple[Any, StageRecipe]]:
    """The flags and further settings of each run that the command stands for: just one, without a recipe."""
    if not flags.recipe:
        if flags.recipe_stage or flags.recipe_args:
            raise UserError("--recipe_stage and --recipe_args have no effect without a --recipe. Add one.")
        yield flags, StageRecipe()
        return

    flags = replace(flags, output_dir=output_dir_of(flags))
    stages, folder = read_recipe(flags.recipe, flags.recipe_args, flags.recipe_stage), Path(flags.output_dir)
    output = OutputFolder(folder, flags.cache_dir)
    with joined():
        if flags.overwrite_output_dir:
            on_main(lambda: _refuse_removing_inputs(output, flags, ("recipe", *_FILES_TO_READ)))
        model = together(lambda: open_model(flags.model_name_or_path, Settings(**vars(flags)).picked(Access)))
    modules = {name: tuple(c.__name__ for c in type(module).__mro__) for name, module in model.skeleton.named_modules()}
    modules |= {name: ("Linear",) for name, site in model.sites.items() if site.kind == "expert"}
    names = ModelNames(model.sites, modules)
    settings = [settings_from(stage.content, stage.where, names) for stage in stages]
    runs = [_stage_flags(flags, stage.name, decided) for stage, decided in zip(stages, settings, strict=True)]
    for index in range(len(stages) - 1):
        runs[index].output_dir = runs[index + 1].model_name_or_path = str(folder / "stages" / str(index + 1))
    for index, stage_flags in enumerate(runs):
        stage_flags.recipe = stages[index].text  # so that a resume notices a changed recipe
        stage_flags.overwrite_output_dir &= len(stages) == 1

    is_chain = len(stages) > 1 and not flags.dry_run
    is_finished = is_chain and on_main(lambda: _claim(flags, output))
    if is_finished:
        _check_earlier_stages(runs, settings)
    with holding(folder) if is_chain and not is_finished else nullcontext():
        for index in range(len(stages) - 1 if is_finished else 0, 1 if flags.dry_run else len(stages)):
            say("\n".join([f"\nRecipe stage {stages[index].name}", *stages[index].notices, *settings[index].notices]))
            yield runs[index], replace(settings[index], text="".join(stage.text for stage in stages[: index + 1]))
    if flags.dry_run and len(stages) > 1:
        say("Later stages were checked against the model's layers, and start from this one's output.")
    if not (flags.lora or flags.dry_run):  # an adapter's checkpoints refer to the stage before
        on_main(lambda: _remove_stages(output))


def _stage_flags(flags: Any, name: str, settings: StageRecipe) -> Any:
    decided = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in settings.flags.items()}
    for key in flags.given.intersection([*_FOR_THE_RECIPE_ALONE, *decided]):
        if key != "do_train" and getattr(flags, key) != decided.get(key):
            raise UserError(f"--{key} {getattr(flags, key)} is for the recipe to decide (stage {name}). Put it there.")
    if settings.distill_modules is not None and not flags.teacher_model:
        raise UserError(f"Stage {name} of the recipe distils, and needs a --teacher_model; `self` is the dense model.")
    return replace(flags, **decided)


def _claim(flags: Any, output: OutputFolder) -> bool:
    """Earlier stages write below the last one's directory. Returns whether that one is already finished."""
    output.check_usable((flags.model_name_or_path, flags.original_model), flags.overwrite_output_dir)
    if (output.path / "nanoqat.json").exists() and not flags.overwrite_output_dir:
        return True
    output.refuse_foreign(_OF_A_RUN)
    lock(output.path)
    if flags.overwrite_output_dir:
        output.remove("*")
        _remove_stages(output)
    if not (output.path / "run.json").exists():
        output.write_text("run.json", json_text({"format_version": FORMAT_VERSION, "unresolved": {}}))
    return False


@joined()
def _check_earlier_stages(runs: list[Any], recipes: list[StageRecipe]) -> None:
    """Check a finished chain's earlier runs, whose settings the last one recorded."""
    last = together(lambda: open_model(runs[-1].output_dir, Settings(**vars(runs[-1])).picked(Access)))
    stored = [stage["flags"] for stage in last.record["stages"][-len(runs) : -1]]
    for flags, recipe, earlier in zip(runs, recipes, stored, strict=False):
        check_finished(resuming.as_begun(as_asked(flags, recipe), earlier), earlier, last)


def _remove_stages(output: OutputFolder) -> None:
    for folder in output.path.glob("stages/[0-9]*"):
        if not (folder.is_symlink() or folder.parent.is_symlink()):
            replace(output, path=folder).remove("*")
        with suppress(OSError):
            folder.rmdir()
            folder.parent.rmdir()
