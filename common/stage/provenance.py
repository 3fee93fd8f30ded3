"""What a run is made from: recorded once, and checked wherever it is relied on."""

from functools import partial
from pathlib import Path
from typing import Any

from ..storage.hub import Access
from ..storage.model_folder import open_model
from ..system.errors import UserError
from ..system.ranks import on_main, together
from .flags import Settings
from .reading import read_data
from .resuming import check_same_inputs
from .run import Run


def identities(run: Run) -> dict[str, Any]:
    """For run.json. The original is checked against what the chain's first stage recorded."""
    models = {"input": run.input, "original": run.original, "teacher": run.teacher}
    if run.original is run.input:
        del models["original"]
    found = on_main(lambda: {role: model.identity for role, model in models.items() if model})
    first = run.input.record.get("original_identity") if run.input.record["stages"] else found["input"]
    if first and found.get("original", first) != first:
        problem = f"{run.original.name} is not the model that {run.input.name} was made from: its weights differ."
        raise UserError(f"{problem} Give that one with --original_model.")
    return {"identities": found, "input_fingerprint": on_main(run.input.fingerprint)}


def check_finished(flags: Settings, earlier: dict[str, Any]) -> None:
    """A finished run answers only for the inputs that it had. Those that are gone or on the hub are not checked."""
    found: dict[str, Any] = {"identities": {}}
    names = {"input": flags.model_name_or_path, "teacher": flags.teacher_model, "original": flags.original_model}
    for role, name in names.items():
        if name and on_main(Path(name).is_dir):
            model = together(partial(open_model, name, flags.picked(Access)))
            found["identities"][role] = on_main(partial(getattr, model, "identity"))
            found |= {"input_fingerprint": on_main(model.fingerprint)} if role == "input" else {}
    check_same_inputs(found, earlier)
    sources = [*flags.dataset, *flags.eval_dataset]
    are_here = on_main(lambda: all(Path(name).exists() for name in sources))
    if sources and are_here:
        stage = together(lambda: open_model(flags.output_dir, flags.picked(Access)))  # it has the input's tokenizer
        check_same_inputs({"data_fingerprint": read_data(flags, stage).fingerprint}, earlier)
