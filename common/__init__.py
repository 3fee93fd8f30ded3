"""What the scripts use. These names are a promise: programs that use them keep working in later releases."""

from .batches import Batch
from .calibration import calibrate
from .command_line import parse_flags
from .errors import UserError
from .flags import (
    DataFlags,
    DistillationFlags,
    ModelFlags,
    PruningFlags,
    QuantizationFlags,
    RunFlags,
    SparseTrainingFlags,
    StageFlags,
    flag,
)
from .language_model import LanguageModel, Output
from .launcher import launch
from .losses import distillation_loss, forward_kl, label_loss
from .opening import open_run
from .process import on_main, say, warn
from .recipe_stages import recipe_stages
from .run import Run
from .saving import save
from .served import open_served
from .training import load_model, load_teacher, train

__all__ = [
    "Batch",
    "DataFlags",
    "DistillationFlags",
    "LanguageModel",
    "ModelFlags",
    "Output",
    "PruningFlags",
    "QuantizationFlags",
    "Run",
    "RunFlags",
    "SparseTrainingFlags",
    "StageFlags",
    "UserError",
    "calibrate",
    "distillation_loss",
    "flag",
    "forward_kl",
    "label_loss",
    "launch",
    "load_model",
    "load_teacher",
    "on_main",
    "open_run",
    "open_served",
    "parse_flags",
    "recipe_stages",
    "save",
    "say",
    "train",
    "warn",
]
