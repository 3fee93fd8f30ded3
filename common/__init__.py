"""What the scripts use. These names are a promise: programs that use them keep working in later releases."""

import codecs
import io
import locale
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .flags.command_line import parse_flags
from .flags.groups import *  # noqa: F403
from .system.errors import UserError

if TYPE_CHECKING:
    from ._with_torch import *  # noqa: F403

__all__ = [
    *("parse_flags", "flag", "UserError", "launch", "on_main", "say", "warn"),
    *("ModelFlags", "DataFlags", "QuantizationFlags", "RunFlags", "StageFlags"),
    *("DistillationFlags", "PruningFlags", "SparseTrainingFlags"),
    *("ComparisonFlags", "open_comparison", "score_models", "report_comparison"),
    *("open_run", "recipe_stages", "Run", "calibrate", "load_model", "load_teacher", "train", "save", "open_served"),
    *("usual_export_format", "parameter_groups", "phases", "steps", "Step", "sample"),
    *("Batch", "Document", "LanguageModel", "Output", "label_loss", "distillation_loss", "forward_kl"),
]


def __getattr__(name: str) -> Any:
    """Import the names that need torch at their first use. That takes seconds, and --help does without."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("._with_torch", __name__), name)


def launch(main: Callable[[], None]) -> None:
    """Run `main` as a job: join the other ranks, stop on signals, and turn a failure into one message and an exit."""
    if codecs.lookup(locale.getencoding()).name == "ascii":
        with suppress(locale.Error):  # torch reads files of its own, which are UTF-8, in the locale's encoding
            locale.setlocale(locale.LC_CTYPE, "C.UTF-8")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # an ASCII locale cannot show every row or path
            stream.reconfigure(errors="backslashreplace")
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"  # or gaps take up to a third of a GPU
    if {"-h", "--help"}.intersection(sys.argv[1:]):
        main()  # its parse_flags prints the help and exits
    import_module("._with_torch", __name__).run_on_this_rank(main)
