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
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "the model: a name on the Hugging Face Hub, a model's or a peft adapter's folder, an earlier run's output "
        "directory, or a checkpoint",
    )
    output_dir: str = flag("", "the directory to write the result to (default: out/ and the script's name)")
    overwrite_output_dir: bool = flag(False, "start again, replacing what an earlier run wrote there")
    original_model: str | None = flag(
        None, "where the unquantized model is now, if you moved it since an earlier run read it"
    )
    cache_dir: str | None = flag(
        None, "where to keep downloads, tokenized data and the model's own text (default: HF_HOME)"
    )
    trust_remote_code: bool = flag(False, "allow a model to run the Python code that comes with it")
    attn_implementation: str | None = flag(
        None,
        "transformers' attention code to use, such as sdpa, eager or flash_attention_2 (default: a fast one that is "
        "checked at the start)",
    )
    bf16: bool = flag(
        True,
        "compute and save in bfloat16; false uses float32. A run on an earlier run's output keeps that one's choice",
    )
    dry_run: bool = flag(
        False, "check the flags, the data and the memory, and describe the run without loading any weights"
    )
    # Which flags the user set, on the command line, in --config or as keywords.
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    script_name: str = field(default="", compare=False, repr=False, kw_only=True)


@dataclass
class DataFlags:
    """Data"""

    dataset: list[str] = flag(
        [],
        "the training data: files, folders, globs or names on the Hub. Without any, the model writes text for itself",
    )
    dataset_weights: list[float] = flag([], "each dataset's share of the rows, such as 3 1")
    own_text_share: float | None = flag(
        None,
        "the share of the text for calibration and distillation that the model writes itself, so that it keeps the "
        "skills that your data does not show (default: 0.25 if you give a single --dataset)",
        at_least=0,
    )
    dataset_config: str | None = flag(None, "the configuration (subset) of a dataset on the Hub")
    dataset_split: str | None = flag(None, "the split to train on")
    eval_dataset: list[str] = flag(
        [], "the data to evaluate on (default: 5% of --dataset is held out, at most 256 rows)"
    )
    eval_split: str | None = flag(None, "the split to evaluate on")
    columns: list[str] = flag(
        [], "what your columns hold, if they have unusual names, such as prompt=Frage completion=Antwort, or text=body"
    )
    encoding: str | None = flag(None, "the data files' encoding, such as cp1251, if it is guessed wrongly")
    train_size: int = flag(0, "use only this many rows to train on; 0 is all", at_least=0)
    eval_size: int = flag(
        0, "use this many rows of each --eval_dataset, or hold out this many; 0 is the default amount", at_least=0
    )
    model_max_length: int = flag(2048, "the most tokens in a sequence; a longer row is truncated", at_least=2)
    packing: bool = flag(
        True, "put several short rows into one sequence, which is faster. They do not attend to each other"
    )
    streaming: bool = flag(False, "read the data while training, without tokenizing it all first; needs --max_steps")
    keep_columns: list[str] = flag([], "other columns of the training rows, for a loss of your own to read")


@dataclass
class QuantizationFlags:
    """Quantization"""

    quant_cfg: str | None = flag(
        None,
        "how to quantize: a scheme such as INT4_W, INT4_W_INT8_A or Q4_K_M, a ModelOpt preset, or a file of rules. "
        "See docs/schemes.md",
    )
    group_size: int | None = flag(
        None,
        "how many weights share a scale. Fewer is more accurate and a little larger; -1 is a whole row of the "
        "matrix (default: the scheme's, usually 128)",
    )
    embedding_format: str | None = flag(
        None, "also quantize the embedding and the output layer, to a format such as INT8"
    )
    target_size: str | None = flag(None, "choose each layer's format for an export of at most this size, such as 4.5GB")
    ignore: list[str] = flag(
        [], "layers to leave unquantized and unpruned, such as down_proj or model.layers.0; also globs and re: patterns"
    )
    calib_size: int = flag(512, "how many rows calibration reads", at_least=1)
    calib_algorithm: str | None = flag(
        None,
        "how calibration chooses the quantized values. max is the fastest and reconstruct the most accurate "
        "(default: reconstruct, or gptq on under 8,192 tokens; a preset names its own)",
        choices=ALGORITHMS,
    )
    smoothing_strength: float | None = flag(
        None,
        "apply SmoothQuant first, with a strength from 0 to 1, such as 0.8. That makes the activations easier to "
        "quantize, and the weights harder",
        at_least=0,
    )
    dampening: float = flag(
        0.01,
        "GPTQ's regularization, as a share of its Hessian's mean diagonal. More trusts the calibration text less",
        at_least=0,
    )
    keep_zeros: bool | None = flag(
        None, "keep the zeros of a model that was pruned elsewhere (default: in layers that look pruned)"
    )
    compress: bool = flag(False, "keep the weights packed in memory and on disk; with --lora this is QLoRA")


@dataclass
class RunFlags:
    """Running"""

    do_eval: bool = flag(True, "evaluate the model beside the unquantized one, before and after training")
    per_device_eval_batch_size: int = flag(4, "sequences that one GPU evaluates at once", at_least=1)
    eval_answers: int = flag(
        3, "how many evaluation rows get a sample answer in the output directory's README", at_least=0
    )
    seed: int = flag(
        42, "the random seed, for the order of rows, the model's own text, adapters and dropout", at_least=0
    )
    torch_compile: bool = flag(
        True,
        "use torch.compile for the quantizers and the loss. Whole blocks are compiled too in a long run, or if you "
        "give this flag",
    )
    full_determinism: bool = flag(False, "make GPU runs repeat bit for bit, at some cost in speed")
    shard_size: int = flag(
        0,
        "how many GPUs share one copy of the model; 0 is all. Fewer takes more memory and less network traffic",
        at_least=0,
    )
    cpu_offload: bool = flag(False, "keep the weights, gradients and optimizer state in host memory, which is slower")
    device_memory: str | None = flag(None, "the memory of one GPU to plan for, such as 80GB (default: what it has)")
    num_gpus: int = flag(0, "with --dry_run, the number of GPUs to plan for; this machine needs none", at_least=0)
    skip_memory_check: bool = flag(False, "start a run even if it is not expected to fit in memory")
    ddp_timeout: int = flag(1800, "seconds to wait for a process that hangs, before the run stops", at_least=1)


@dataclass
class TrainingFlags:
    """Training"""

    do_train: bool = flag(True, "false skips training, so the run only calibrates, evaluates and saves")
    max_steps: int = flag(-1, "optimizer steps; if positive, it overrides --num_train_epochs", at_least=-1)
    num_train_epochs: float = flag(
        1.0, "passes over the data (default: 1 with a teacher, and otherwise more the fewer rows there are)", at_least=0
    )
    # A step of an adapter moves the merged weight about a tenth as far as a step of its own.
    learning_rate: float = flag(
        1e-5,
        "the peak learning rate (default: the run chooses one for the model, and prints it)",
        at_least=0,
        when={"lora": 3e-4, "teacher_model": 3e-5},
    )
    scale_learning_rate: float = flag(
        5e-4,
        "the peak learning rate of the scales, which turn quantized numbers back into weights; 0 freezes them "
        "(default: the run chooses one for the format, and prints it)",
        at_least=0,
    )
    lr_scheduler_type: str = flag("linear", "how the learning rates fall during the run", choices=SCHEDULES)
    warmup_steps: float = flag(
        0.0,
        "steps of warm-up, or a share of all steps if below 1 (default: 0 with a teacher, and otherwise 0.05)",
        at_least=0,
    )
    weight_decay: float = flag(0.0, "AdamW's decay, on matrices only", at_least=0)
    adam_beta1: float = flag(0.9, "decay of AdamW's first moment", at_least=0)
    adam_beta2: float = flag(0.999, "decay of AdamW's second moment", at_least=0)
    adam_epsilon: float = flag(1e-8, "added to AdamW's denominator", at_least=1e-30)
    max_grad_norm: float = flag(1.0, "clip the gradient to this norm; 0 does not clip", at_least=0)
    router_loss_weight: float | None = flag(
        None,
        "in a mixture of experts, the weight of the load-balancing loss (default: the model's own)",
        at_least=0,
        when={"teacher_model": 0.0},
    )
    per_device_train_batch_size: int = flag(
        4,
        "sequences that one GPU trains on at once (default: 4 with a teacher, and otherwise by the data's size)",
        at_least=1,
    )
    gradient_accumulation_steps: int = flag(1, "batches that each GPU adds up for one optimizer step", at_least=1)
    gradient_checkpointing: bool | None = flag(
        None, "save memory by computing blocks again in the backward pass (default: as many as the memory requires)"
    )
    lora: bool = flag(False, "train a LoRA adapter and freeze the weights, which takes much less memory")
    lora_rank: int = flag(8, "the adapter's rank", at_least=1)
    lora_alpha: float = flag(16.0, "the adapter's product is multiplied by alpha / rank", at_least=1e-30)
    lora_target_modules: list[str] = flag([], "layers that get an adapter (default: all projections)")


@dataclass
class ProgressFlags:
    """Progress"""

    logging_steps: int = flag(10, "steps between lines of log.jsonl", at_least=1)
    eval_steps: int = flag(
        0,
        "steps between evaluations (default: the run evaluates at its start and its end. A fine-tune of several "
        "epochs evaluates six times)",
        at_least=0,
    )
    save_steps: int = flag(500, "steps between checkpoints; 0 is never", at_least=0)
    save_minutes: float = flag(30.0, "minutes between checkpoints; 0 is never", at_least=0)
    save_total_limit: int = flag(2, "checkpoints to keep; 0 keeps all", at_least=0)
    load_best_model_at_end: bool | None = flag(
        None,
        "true ends the run on the weights that evaluated best, and false on the last ones (default: the best in a "
        "fine-tune of several epochs, or without --dataset. Any other run ends on the last, unless they are worse "
        "than its start)",
    )
    resume_from_checkpoint: str | None = flag(None, "a checkpoint to go on from (default: the newest in --output_dir)")
    report_to: list[str] = flag([], "also log to these", choices=["none", "tensorboard", "wandb"])


@dataclass
class DistillationFlags:
    """Distillation"""

    teacher_model: str | None = flag(None, "the model to imitate; self is the unquantized model")
    temperature: float = flag(1.0, "divides both models' logits before they are compared", at_least=1e-3)
    label_loss_weight: float = flag(
        0.0, "also learn from the data's labels, with this share of the loss, from 0 to 1", at_least=0
    )
    block_loss_weight: float = flag(
        0.0, "also make each block's output match the teacher's, with this weight in the loss", at_least=0
    )


@dataclass
class PruningFlags:
    """Pruning"""

    sparsity: str | None = flag(None, "how much to prune: 2:4 keeps 2 of every 4 weights, and 0.7 prunes 70% of them")
    prune_algorithm: str | None = flag(None, "how to choose the zeros (default: sparsegpt)", choices=PRUNERS)


@dataclass
class SparseTrainingFlags:
    """Gradual pruning and recipes"""

    prune_steps: int = flag(
        0, "prune gradually during this many training steps, smallest weights first, and not at once", at_least=0
    )
    recipe: str | None = flag(None, "an llm-compressor recipe: a file, or the YAML itself")
    recipe_stage: str | None = flag(None, "run only this stage of the recipe")
    recipe_args: list[str] = flag([], "values for the recipe's variables, as name=value")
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

    models: list[str] = flag(
        [], "the models to compare, of which the first is the reference. They may also come first, without this flag"
    )
    dataset: list[str] = flag([], "hub names, files, folders or globs; without one the first model writes text")
    dataset_split: str | None = flag(None, "the split to evaluate on")
    eval_size: int = flag(0, "the first rows of each --dataset to use; 0 is all", at_least=0)
    max_new_tokens: int = flag(
        0,
        "an answer that is longer counts as never ending; 0 is twice the longest expected answer, plus 16",
        at_least=0,
    )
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
