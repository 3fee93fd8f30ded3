"""What a run is made from: its models, its data and the files that its flags name. Recorded once, and checked after.

A script that has changed gets only a warning, so that a run can go on after a fix or an upgrade.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

from ..data.selection import Data, DataSettings, prepare_data
from ..data.tokenizing import READER_VERSION
from ..flags.groups import documented_fields
from ..flags.settings import Settings
from ..schemes.modelopt_files import with_its_imports
from ..storage.hub import Access
from ..storage.identity import digest_of, file_digests
from ..storage.model_folder import ModelFolder, open_model
from ..storage.run_folder import START_AGAIN
from ..system.errors import NotFound, UserError
from ..system.ranks import on_main, say, together, warn
from .run import Run

_FLAGS = {"input": "--model_name_or_path", "original": "the chain's first model", "teacher": "--teacher_model"}


def read_data(flags: Settings, model: ModelFolder) -> Data:
    return prepare_data(flags.picked(DataSettings), model.tokenizer, model.vocab_size, model.stop_tokens)


def _models(run: Run) -> dict[str, ModelFolder]:
    models = {"input": run.input, "original": None if run.original is run.input else run.original}
    return {role: model for role, model in (models | {"teacher": run.teacher}).items() if model}


def provenance(run: Run) -> dict[str, Any]:
    """Return the hashes for run.json."""
    identities = {role: model.identity for role, model in _models(run).items()}
    return {"identities": identities, "named_files": _named_files(run.flags), "data": _identify(run.data, run.flags)}


def _identify(data: Data, flags: Settings) -> dict[str, Any]:
    streamed = file_digests([Path(name) for name in data.streamed_files], flags.cache_dir)
    return {"rows": data.fingerprint, "reader": READER_VERSION, "streamed": digest_of(streamed)}


def _named_files(flags: Settings) -> dict[str, str]:
    """Hash a file of rules, and whatever files the script's own flags name."""
    found = {}
    for name in set(flags.taken) - documented_fields(Settings).keys():
        values = getattr(flags, name) if isinstance(getattr(flags, name), list) else [getattr(flags, name)]
        if files := [Path(value) for value in values if isinstance(value, str | Path) and os.path.isfile(value)]:
            found[name] = digest_of(file_digests(files, flags.cache_dir))
    if flags.quant_cfg and os.path.isfile(flags.quant_cfg):
        found["quant_cfg"] = digest_of(with_its_imports(Path(flags.quant_cfg)))
    return found


def check_provenance(run: Run, earlier: dict[str, Any] | None) -> None:
    """Refuse another original than the chain's, and in a resume, whatever has changed since the run began."""
    if run.original is not run.input:
        first = run.input.record["original_identity"] if run.input.record["stages"] else run.input.identity
        if changed := run.original.changes_since(first):
            problem = f"{run.original.name} is not the model that {run.input.name} was made from: it differs in"
            raise UserError(f"{problem} {changed}. Give that one with --original_model.")
    if earlier:
        _check_models_and_files(_models(run), run.flags, earlier)
        if not _has_same_rows(run.data, run.flags, earlier):
            warn("nanoqat now reads this run's data otherwise than when it began. It goes on with today's rows.")


def check_finished(flags: Settings, earlier: dict[str, Any], stage: ModelFolder) -> None:
    """Make a resume's checks on a finished run. What it took from the hub cannot change, as it has a revision."""
    names = {"input": flags.model_name_or_path, "teacher": flags.teacher_model}
    names["original"] = flags.original_model or stage.record["original_model"]
    revisions = {"input": earlier["input_revision"], "teacher": earlier["teacher_revision"]}
    revisions["original"] = stage.record["revision"]
    models = {}
    for role, name in names.items():
        if role not in earlier["identities"] or name in (None, "self"):
            continue
        if on_main(Path(name).is_dir):
            models[role] = together(partial(open_model, name, flags.picked(Access)))
        elif not (revisions[role] or Path(name).parent.name == "stages"):  # a recipe removes those
            say(f"{name} is gone, so it is not checked for changes.")
    on_main(lambda: _check_models_and_files(models, flags, earlier))
    try:
        data = read_data(flags, stage)  # the stage has its input's tokenizer
    except NotFound as error:
        return say(f"The data is not checked for changes. {error}")
    if not on_main(lambda: _has_same_rows(data, flags, earlier)):
        say("The data is not checked for changes, since nanoqat now reads it otherwise.")


def _check_models_and_files(models: dict[str, ModelFolder], flags: Settings, earlier: dict[str, Any]) -> None:
    for role, model in models.items():
        if changed := model.changes_since(earlier["identities"].get(role, {})):
            raise _changed(f"The files of {_FLAGS[role]}", f" ({changed})")
    for name, digest in _named_files(flags).items():
        if earlier["named_files"].get(name, digest) != digest:
            raise _changed(f"The contents of --{name} {getattr(flags, name)}")


def _has_same_rows(data: Data, flags: Settings, earlier: dict[str, Any]) -> bool:
    """Return False if they differ and the run began under another reader. Any other difference is refused."""
    now = _identify(data, flags)
    then = now | earlier["data"]
    if now != then and (now["reader"] == then["reader"] or now["streamed"] != then["streamed"]):
        raise _changed("The contents of --dataset or --eval_dataset")
    return now["rows"] == then["rows"]


def _changed(subject: str, detail: str = "") -> UserError:
    return UserError(f"{subject} have changed since the run began{detail}. Restore them, {START_AGAIN}")
