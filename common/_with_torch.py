"""The public names that need torch. `common` imports them when the first is used."""

from .model.batch import Batch, Document
from .model.language_model import LanguageModel, Output
from .model.losses import distillation_loss, forward_kl, label_loss
from .stage.calibrating import calibrate
from .stage.chain import recipe_stages
from .stage.comparing import open_comparison, report_comparison, score_models
from .stage.models import load_model, load_teacher, open_served, sample, usual_export_format
from .stage.phases import phases
from .stage.run import Run
from .stage.saving import save
from .stage.startup import open_run
from .stage.steps import parameter_groups, steps, train
from .system.ranks import on_main, run_on_this_rank, say, warn
from .training.step import Step
