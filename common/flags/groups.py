"""The flags, in groups. A script's own dataclass inherits the groups that it takes; a run has all."""

import copy
import hashlib
import sys
from collections.abc import Collection
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

from ..calibration.algorithms import ALGORITHMS

BOOLEANS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
PRUNERS = ["sparsegpt", "wanda", "magnitude"]
SCHEDULES = ["linear", "cosine", "cosine_with_restarts", "constant", "constant_with_warmup", "inverse_sqrt"]


def flag(
    default: Any,
    help: str,
    *,
    choices: Collection | None = None,
    at_least: float | None = None,
    when: dict | None = None,
) -> Any:
    """Make a documented dataclass field, which becomes a flag.

    `when` has other defaults, such as {"lora": 3e-4, "teacher_model=self": 5e-4}. The first whose flag is set counts.
    """
    metadata = {"help": help, "choices": choices, "at_least": at_least, "when": when}
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class ModelFlags:
    """Model"""

    model_name_or_path: str = flag(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "hub name, model folder, peft adapter, earlier stage or its checkpoint"
    )
    output_dir: str = flag("", "where to write (default: out/<script>)")
    overwrite_output_dir: bool = flag(False, "start again, replacing what an earlier run wrote there")
    original_model: str | None = flag(None, "where the chain's first model is now, if it moved")
    cache_dir: str | None = flag(None, "for downloads and tokenized data, instead of HF_HOME")
    trust_remote_code: bool = flag(False, "run the model's own Python code")
    attn_implementation: str | None = flag(None, "sdpa, eager, flash_attention_2, ...; else transformers chooses")
    bf16: bool = flag(True, "the chain's dtype is bfloat16; false makes it float32. Later stages inherit it")
    dry_run: bool = flag(False, "check everything and describe the run, without loading weights")
    # Which flags the user set, on the command line, in --config or as keywords.
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    script_name: str = field(default="", compare=False, repr=False, kw_only=True)


@dataclass
class DataFlags:
    """Data"""

    dataset: list[str] = flag([], "hub names, files, folders or globs; without one the model writes its own text")
    dataset_weights: list[float] = flag([], "each dataset's share of the mix")
    own_text_share: float | None = flag(
        None,
        "share of the model's own text in calibration and distillation (default: 0.25 beside one dataset)",
        at_least=0,
    )
    dataset_config: str | None = flag(None, "a hub dataset's configuration")
    dataset_split: str | None = flag(None, "the split to train on")
    eval_dataset: list[str] = flag([], "as --dataset; without one a small part of that is held out")
    eval_split: str | None = flag(None, "the split to evaluate on")
    columns: list[str] = flag([], "your own column names, such as prompt=Frage completion=Antwort, or text=body")
    encoding: str | None = flag(None, "the data files' encoding, where it cannot be told")
    train_size: int = flag(0, "rows to train on; 0 is all", at_least=0)
    eval_size: int = flag(0, "rows of each --eval_dataset, or to hold out; 0 is all, or a small part", at_least=0)
    model_max_length: int = flag(2048, "the most tokens in a sequence; a longer row is truncated", at_least=2)
    packing: bool = flag(True, "fill each sequence with several documents, which do not see each other")
    streaming: bool = flag(False, "read the data as training goes; needs --max_steps")
    keep_columns: list[str] = flag([], "other columns of the training rows, for a loss of your own to read")


@dataclass
class QuantizationFlags:
    """Quantization"""

    quant_cfg: str | None = flag(None, "a scheme such as INT4_W_INT8_A, a ModelOpt preset, or a file of rules")
    group_size: int | None = flag(None, "weights that share a scale; -1 is a whole row (default: the scheme's)")
    embedding_format: str | None = flag(
        None, "quantize the embedding and the head, such as INT8; a tied pair stays tied"
    )
    target_size: str | None = flag(None, "choose each layer's format for an export of at most this size, such as 4.5GB")
    ignore: list[str] = flag([], "layers to leave alone: names, globs or re: patterns")
    calib_size: int = flag(512, "rows to calibrate on", at_least=1)
    calib_algorithm: str | None = flag(
        None,
        "how to find codes (default: the scheme's own, else reconstruct; gptq on little text)",
        choices=ALGORITHMS,
    )
    smoothing_strength: float | None = flag(None, "apply SmoothQuant first, with this alpha from 0 to 1", at_least=0)
    dampening: float = flag(
        0.01,
        "share of the mean diagonal that solvers add to a Hessian; reconstruct adds more on few tokens",
        at_least=0,
    )
    keep_zeros: bool | None = flag(
        None, "keep the zeros of a model that was pruned elsewhere (default: in layers that look pruned)"
    )
    compress: bool = flag(False, "store the weights packed; with --lora this is QLoRA")


@dataclass
class RunFlags:
    """Running"""

    do_eval: bool = flag(True, "measure loss, perplexity and KL from the original")
    per_device_eval_batch_size: int = flag(4, "sequences that a rank evaluates at once", at_least=1)
    eval_answers: int = flag(3, "evaluation rows that both models continue in the stage's README", at_least=0)
    seed: int = flag(42, "for the order of rows, the model's own text, adapters and dropout", at_least=0)
    torch_compile: bool = flag(True, "compile quantizers and loss; whole blocks too if given, or in a long run")
    full_determinism: bool = flag(False, "make GPU runs repeat bit for bit, at some cost in speed")
    shard_size: int = flag(0, "ranks per copy of the model; 0 is all of them", at_least=0)
    cpu_offload: bool = flag(False, "keep weights, gradients and optimizer state in host memory")
    ddp_timeout: int = flag(1800, "seconds to wait for a rank while calibrating, training and saving", at_least=1)


@dataclass
class TrainingFlags:
    """Training"""

    do_train: bool = flag(True, "false calibrates, evaluates and saves")
    max_steps: int = flag(-1, "optimizer steps; if positive, it overrides --num_train_epochs", at_least=-1)
    num_train_epochs: float = flag(
        1.0, "passes over the data; on labels, the default is 30 / rows^(1/4), from 1 to 10", at_least=0
    )
    # A step of an adapter moves the merged weight about a tenth as far as a step of its own.
    learning_rate: float = flag(
        1e-5,
        "peak rate. Unless it is given, a run on labels takes one from the model's width, and quantized weights that "
        "learn from the original take a share of a quantization step",
        at_least=0,
        when={"lora": 3e-4, "teacher_model": 3e-5},
    )
    scale_learning_rate: float = flag(
        5e-4, "peak rate of the scales' logarithms, or 0.0064 / 2^bits for integers; 0 freezes them", at_least=0
    )
    lr_scheduler_type: str = flag("linear", "how the rates fall", choices=SCHEDULES)
    warmup_steps: float = flag(
        0.0, "steps of warm-up; below 1, a share of all steps; on labels, by default 0.05", at_least=0
    )
    weight_decay: float = flag(0.0, "AdamW's decay, on matrices only", at_least=0)
    adam_beta1: float = flag(0.9, "decay of AdamW's first moment", at_least=0)
    adam_beta2: float = flag(0.999, "decay of AdamW's second moment", at_least=0)
    adam_epsilon: float = flag(1e-8, "added to AdamW's denominator", at_least=1e-30)
    max_grad_norm: float = flag(1.0, "clip the gradient to this norm; 0 does not clip", at_least=0)
    router_loss_weight: float | None = flag(
        None,
        "weight of the experts' balancing loss (default: the model's own; 0 with a teacher)",
        at_least=0,
        when={"teacher_model": 0.0},
    )
    per_device_train_batch_size: int = flag(
        4,
        "sequences that a rank trains on at once; on labels, the data sizes the step unless this is given",
        at_least=1,
    )
    gradient_accumulation_steps: int = flag(1, "such batches in a step", at_least=1)
    gradient_checkpointing: bool | None = flag(None, "recompute blocks in backward (default: from 1B parameters)")
    lora: bool = flag(False, "train a low-rank adapter, and freeze the weights")
    lora_rank: int = flag(8, "the adapter's rank", at_least=1)
    lora_alpha: float = flag(16.0, "the adapter's product is multiplied by alpha / rank", at_least=1e-30)
    lora_target_modules: list[str] = flag([], "layers that get an adapter (default: all projections)")


@dataclass
class ProgressFlags:
    """Progress"""

    logging_steps: int = flag(10, "steps between lines of log.jsonl", at_least=1)
    eval_steps: int = flag(0, "steps between evaluations; 0 evaluates at the start and the end only", at_least=0)
    save_steps: int = flag(500, "steps between checkpoints; 0 is never", at_least=0)
    save_minutes: float = flag(30.0, "minutes between checkpoints; 0 is never", at_least=0)
    save_total_limit: int = flag(2, "checkpoints to keep; 0 keeps all", at_least=0)
    load_best_model_at_end: bool | None = flag(
        None,
        "true ends on the best weights, false on the last (default: true on own text or repeated labels; else the "
        "better of start and end)",
    )
    resume_from_checkpoint: str | None = flag(None, "a checkpoint to go on from (default: the newest in --output_dir)")
    report_to: list[str] = flag([], "also log to these", choices=["none", "tensorboard", "wandb"])


@dataclass
class DistillationFlags:
    """Distillation"""

    teacher_model: str | None = flag(None, "the model to imitate; self is the one that the chain started from")
    temperature: float = flag(1.0, "divides both models' logits", at_least=1e-3)
    label_loss_weight: float = flag(0.0, "share of the label loss, from 0 to 1; the KL gets the rest", at_least=0)
    block_loss_weight: float = flag(0.0, "weight of the relative squared error of each block's output", at_least=0)


@dataclass
class PruningFlags:
    """Pruning"""

    sparsity: str | None = flag(None, "N:M keeps N of every M weights (2:4); a fraction is the share pruned (0.5)")
    prune_algorithm: str | None = flag(None, "how to choose the zeros (default: sparsegpt)", choices=PRUNERS)


@dataclass
class SparseTrainingFlags:
    """Gradual pruning and recipes"""

    prune_steps: int = flag(0, "reach --sparsity over this many steps, by magnitude", at_least=0)
    recipe: str | None = flag(None, "an llm-compressor recipe: a file, or the YAML itself")
    recipe_stage: str | None = flag(None, "run only this stage of it")
    recipe_args: list[str] = flag([], "values for its variables, as name=value")
    # Only a recipe sets these, so the command line does not offer them. Times are in epochs.
    prune_layers: list[str] | None = None  # in place of all projections
    prune_epochs: tuple[float, float] | None = None  # in place of --prune_steps
    prune_every_epochs: float | None = None
    initial_sparsity: float = 0.0
    prune_power: float = 3.0
    keep_zeros_layers: list[str] | None = None  # as --keep_zeros, for these layers
    hold_epochs: tuple[float, float] | None = None  # when their zeros are kept; None is always
    distill_modules: list[str] | None = None  # whose outputs --block_loss_weight compares, in place of the blocks
    files_to_save: dict[str, str] = field(default_factory=dict)  # their texts, by their names in the stage
    set_by_recipe: frozenset[str] = frozenset()


@dataclass
class StageFlags(ProgressFlags, TrainingFlags, RunFlags, QuantizationFlags, DataFlags, ModelFlags):
    """What every script that trains takes."""


def _as_in_a_stage(name: str) -> Any:
    """Declare a flag that is the same as the one of this name in StageFlags."""
    return copy.copy(StageFlags.__dataclass_fields__[name])


@dataclass
class ComparisonFlags(ModelFlags):
    """Comparing"""

    models: list[str] = flag([], "the models; they may also come first, without a flag")
    dataset: list[str] = flag([], "hub names, files, folders or globs; without one the first model writes text")
    dataset_split: str | None = flag(None, "the split to evaluate on")
    eval_size: int = flag(0, "the first rows of each --dataset to use; 0 is all", at_least=0)
    max_new_tokens: int = flag(0, "a longer answer never ends; 0 is twice the longest expected, and 16", at_least=0)
    dataset_config: str | None = _as_in_a_stage("dataset_config")
    columns: list[str] = _as_in_a_stage("columns")
    encoding: str | None = _as_in_a_stage("encoding")
    model_max_length: int = _as_in_a_stage("model_max_length")
    per_device_eval_batch_size: int = _as_in_a_stage("per_device_eval_batch_size")
    seed: int = _as_in_a_stage("seed")
    torch_compile: bool = _as_in_a_stage("torch_compile")
    shard_size: int = _as_in_a_stage("shard_size")
    cpu_offload: bool = _as_in_a_stage("cpu_offload")
    model_name_or_path: str = ""  # these two are not its flags
    original_model: str | None = None


def documented_fields(flags_class: type) -> dict[str, Field]:
    return {each.name: each for each in fields(flags_class) if "help" in each.metadata}


def _declaring_file(flags: ModelFlags) -> str | None:
    return getattr(sys.modules.get(type(flags).__module__), "__file__", None)


def name_of_script(flags: ModelFlags) -> str:
    """Name the file that was run, or else the one that declares these flags."""
    file = _declaring_file(flags)
    return flags.script_name or (Path(file).stem if file else "notebook")


def digest_of_script(flags: ModelFlags) -> str | None:
    """Hash the file that `name_of_script` names, if there is one."""
    file = sys.argv[0] if flags.script_name else _declaring_file(flags)
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if file and Path(file).is_file() else None


def output_dir_of(flags: ModelFlags) -> str:
    return flags.output_dir or f"out/{name_of_script(flags)}"
