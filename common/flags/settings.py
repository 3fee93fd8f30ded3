"""A run's settings: the script's flags with their defaults filled in, checked against each other, and frozen."""

from collections.abc import Sequence
from dataclasses import FrozenInstanceError, dataclass, fields
from typing import Any, TypeVar, cast

from ..system.errors import UserError, require
from ..system.ranks import world_size
from ..system.sizes import parse_size
from .groups import (
    DistillationFlags,
    ModelFlags,
    PruningFlags,
    SparseTrainingFlags,
    StageFlags,
    documented_fields,
    name_of_script,
    output_dir_of,
)

T = TypeVar("T")
# A run stores these and keeps them in a resume, though its script may have no such flag.
DECIDED = ["global_batch_size", "packed_length", "teacher_model", "own_text_size"]
DECIDED += ["sized_rules", "relative_rates", "casts_kv"]
BATCH_FLAGS = {"per_device_train_batch_size", "gradient_accumulation_steps"}
_ONLY_WITH = {
    "lora": ["lora_rank", "lora_alpha", "lora_target_modules"],
    "teacher_model": ["temperature", "label_loss_weight", "block_loss_weight"],
    "do_eval": ["load_best_model_at_end", "eval_steps"],
    "dry_run": ["num_gpus"],
    "dataset": ["streaming", "dataset_weights", "dataset_split"],
}


@dataclass(init=False)
class Settings(SparseTrainingFlags, PruningFlags, DistillationFlags, StageFlags):
    """This is `run.flags`: a script's flags, its own included, and the defaults of those that it does not take.

    Only stage/ and the script see all of them. Every other part gets its own few, through `picked`.
    """

    taken: tuple[str, ...] = ()  # the flags that the script has
    set_explicitly: frozenset[str] = frozenset()  # by the user, a recipe or a statement of the script
    chosen: frozenset[str] = frozenset()  # those, and those with a default of the script's own
    global_batch_size: int = 0
    packed_length: int | None = None  # of a training sequence, if less than --model_max_length; a longer row goes alone
    own_text_size: Sequence[int] = ()  # documents, and tokens in each
    quantize_after: float | None = None  # qat.py's flag. Once decided, it is a number of steps
    max_new_tokens: int = 0  # compare.py's flag
    recomputed_blocks: int = 0  # these two follow from the memory, and are decided anew in a resume
    streams_blocks: bool = False
    casts_kv: bool = False  # keys and values keep a scale of 1
    sized_rules: dict[str, Any] | None = None  # what --target_size chose
    relative_rates: dict[str, Any] | None = None  # see training/learning_rates.py

    def __init__(self, **values: Any) -> None:
        vars(self).update(vars(StageFlags()) | vars(SparseTrainingFlags()) | values)

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"A run's {name} cannot be changed. Set it before open_run.")

    def having(self, **values: Any) -> "Settings":
        """Return a copy with these values."""
        return Settings(**vars(self) | values)

    def picked(self, kind: type[T]) -> T:
        """Return another part's settings: a frozen dataclass whose fields are named as the flags are."""
        return kind(**{each.name: getattr(self, each.name) for each in fields(cast(Any, kind))})


def settings_of(flags: ModelFlags) -> Settings:
    """Fill in the defaults that depend on other flags, and refuse flags that make no sense together."""
    declared = documented_fields(type(flags))
    stock = documented_fields(Settings)
    values = vars(flags) | {"script_name": name_of_script(flags), "output_dir": output_dir_of(flags)}
    # What a flag's `when` can ask for: "lora" if that is set, and "teacher_model=self" if it has that value.
    conditions = {name for name, value in vars(flags).items() if value}
    conditions |= {f"{name}={value}" for name, value in vars(flags).items()}
    named = flags.given | getattr(flags, "set_by_recipe", frozenset())

    explicit, own_defaults = set(), set()
    for name, field in declared.items():
        default = field.default_factory() if callable(field.default_factory) else field.default
        if name in named or values[name] != default:
            explicit.add(name)
            continue
        if field is not stock.get(name):
            own_defaults.add(name)
        other_defaults = field.metadata["when"] or {}
        values[name] = next((value for when, value in other_defaults.items() if when in conditions), default)

    values["do_train"] = "do_train" in declared and values["do_train"]
    values |= {"set_explicitly": frozenset(explicit), "chosen": frozenset(explicit | own_defaults)}
    settings = Settings(**values, taken=tuple(declared))
    _check(settings)
    return settings


def check_shard_size(flags: Settings) -> None:
    ranks = flags.num_gpus or world_size()
    if flags.shard_size and ranks % flags.shard_size:
        raise UserError(f"--shard_size {flags.shard_size} does not divide the {ranks} ranks. Choose another.")


def _check(flags: Settings) -> None:
    if flags.num_gpus or not flags.dry_run:
        check_shard_size(flags)
    if flags.device_memory:
        parse_size(flags.device_memory, "--device_memory")
    for name, limit in (("label_loss_weight", 1), ("adam_beta1", 1 - 1e-9), ("adam_beta2", 1 - 1e-9)):
        if getattr(flags, name) > limit:
            raise UserError(f"--{name} {getattr(flags, name)} is too large. Give a value between 0 and 1.")
    if (flags.own_text_share or 0) > 0.9:
        fix = "Give at most 0.9, or leave --dataset out to use nothing else."
        raise UserError(f"--own_text_share {flags.own_text_share} is too large. {fix}")
    for needed, names in _ONLY_WITH.items():
        for name in flags.given.intersection(names):
            if not getattr(flags, needed) and getattr(flags, name) not in (False, getattr(Settings(), name)):
                raise UserError(f"--{name} has no effect without --{needed}. Add that, or leave --{name} out.")
    if (flags.dataset_config or flags.eval_split) and not (flags.dataset or flags.eval_dataset):
        raise UserError("--dataset_config and --eval_split have no effect without --dataset. Add one.")
    if flags.keep_columns and not flags.dataset:
        fix = "Add a --dataset."
        raise UserError(f"--keep_columns {flags.keep_columns[0]}: the model's own text has no columns. {fix}")
    if flags.do_train and flags.max_steps <= 0:
        if flags.streaming:
            raise UserError("--streaming cannot tell how long the data is. Add --max_steps.")
        if not flags.num_train_epochs or not flags.max_steps:
            raise UserError("--max_steps or --num_train_epochs is 0. To calibrate only, pass --do_train false.")
    for logger in sorted(set(flags.report_to) - {"none"}):
        require(logger, f"--report_to {logger}")
