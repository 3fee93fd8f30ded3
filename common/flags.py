"""The flags, in groups. A script's own dataclass inherits the groups that it takes."""

from dataclasses import dataclass, field
from typing import Any

CALIBRATION_ALGORITHMS = ["max", "mse", "gptq", "reconstruct", "smoothquant", "awq"]
ADAPTER_LEARNING_RATE = 3e-4  # a step of an adapter moves the merged weight about a tenth as far as a step of its own
RIDING_SCALE_LEARNING_RATE = 2e-3


def flag(default: Any, help: str, *, choices: list[str] | None = None, at_least: float | None = None) -> Any:
    """A documented dataclass field that becomes a flag."""
    metadata = {"help": help, "choices": choices, "at_least": at_least}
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
    # Which flags the user set, on the command line or in --config.
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)


@dataclass
class DataFlags:
    """Data"""

    dataset: list[str] = flag([], "hub names, files, folders or globs; without one the model writes its own text")
    dataset_weights: list[float] = flag([], "each dataset's share of the mix")
    dataset_config: str | None = flag(None, "a hub dataset's configuration")
    dataset_split: str | None = flag(None, "the split to train on")
    eval_dataset: list[str] = flag([], "as --dataset; without one a small part of that is held out")
    eval_split: str | None = flag(None, "the split to evaluate on")
    columns: list[str] = flag([], "your own column names, such as prompt=Frage completion=Antwort, or text=body")
    encoding: str | None = flag(None, "the data files' encoding, where it cannot be told")
    train_size: int = flag(0, "rows to train on; 0 is all", at_least=0)
    eval_size: int = flag(0, "rows to evaluate on; 0 is all of --eval_dataset, or a small held-out part", at_least=0)
    model_max_length: int = flag(2048, "tokens in a row", at_least=2)
    packing: bool = flag(True, "fill each row with several documents, which do not see each other")
    streaming: bool = flag(False, "read the data as training goes; needs --max_steps")


@dataclass
class QuantizationFlags:
    """Quantization"""

    quant_cfg: str | None = flag(None, "a scheme such as INT4_W_INT8_A, a ModelOpt preset, or a file of rules")
    group_size: int | None = flag(None, "weights that share a scale; -1 is a whole row (default: the scheme's)")
    ignore: list[str] = flag([], "layers to leave alone: names, globs or re: patterns")
    calib_size: int = flag(512, "rows to calibrate on", at_least=1)
    calib_algorithm: str | None = flag(
        None,
        "how to find scales and codes (default: the preset's or rule file's, else reconstruct; gptq on little text)",
        choices=CALIBRATION_ALGORITHMS,
    )
    smoothing_strength: float | None = flag(None, "apply SmoothQuant first, with this alpha from 0 to 1", at_least=0)
    dampening: float = flag(0.01, "share of the mean diagonal that GPTQ and SparseGPT add to a Hessian", at_least=0)
    compress: bool = flag(False, "store the weights packed; with --lora this is QLoRA")


@dataclass
class RunFlags:
    """Running"""

    do_eval: bool = flag(True, "measure loss, perplexity and KL from the original")
    per_device_eval_batch_size: int = flag(4, "rows that a rank evaluates at once", at_least=1)
    seed: int = flag(42, "for the order of rows, the model's own text, adapters and dropout", at_least=0)
    torch_compile: bool = flag(True, "compile quantizers and loss; whole blocks too if given, or in a long run")
    full_determinism: bool = flag(False, "make GPU runs repeat bit for bit, at some cost in speed")
    shard_size: int = flag(0, "ranks per copy of the model; 0 is all of them", at_least=0)
    cpu_offload: bool = flag(False, "keep weights, gradients and optimizer state in host memory")


@dataclass
class TrainingFlags:
    """Training"""

    do_train: bool = flag(True, "false calibrates, evaluates and saves")
    max_steps: int = flag(-1, "optimizer steps; if positive, it overrides --num_train_epochs", at_least=-1)
    num_train_epochs: float = flag(1.0, "passes over the data", at_least=0)
    learning_rate: float = flag(1e-5, "peak rate; with --lora the default is 3e-4", at_least=0)
    scale_learning_rate: float = flag(
        5e-4,
        "peak rate of the scales' logarithms, up to 2e-3 when distilling integer weights; 0 freezes them",
        at_least=0,
    )
    lr_scheduler_type: str = flag(
        "linear",
        "how the rates fall",
        choices=["linear", "cosine", "cosine_with_restarts", "constant", "constant_with_warmup", "inverse_sqrt"],
    )
    warmup_steps: float = flag(0.0, "steps of warm-up; below 1, a share of all steps", at_least=0)
    weight_decay: float = flag(0.0, "AdamW's decay, on matrices only", at_least=0)
    adam_beta1: float = flag(0.9, "decay of AdamW's first moment", at_least=0)
    adam_beta2: float = flag(0.999, "decay of AdamW's second moment", at_least=0)
    adam_epsilon: float = flag(1e-8, "added to AdamW's denominator", at_least=1e-30)
    max_grad_norm: float = flag(1.0, "clip the gradient to this norm; 0 does not clip", at_least=0)
    per_device_train_batch_size: int = flag(4, "rows that a rank trains on at once", at_least=1)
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
    load_best_model_at_end: bool = flag(False, "end on the best weights, the start included; on without --dataset")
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
    prune_algorithm: str | None = flag(
        None, "how to choose the zeros (default: sparsegpt)", choices=["sparsegpt", "wanda", "magnitude"]
    )


@dataclass
class SparseTrainingFlags:
    """Gradual pruning and recipes"""

    prune_steps: int = flag(0, "reach --sparsity over this many steps, by magnitude", at_least=0)
    recipe: str | None = flag(None, "an llm-compressor recipe: a file, or the YAML itself")
    recipe_stage: str | None = flag(None, "run only this stage of it")
    recipe_args: list[str] = flag([], "values for its variables, as name=value")


@dataclass
class StageFlags(ProgressFlags, TrainingFlags, RunFlags, QuantizationFlags, DataFlags, ModelFlags):
    """What every script that trains takes."""


@dataclass
class AllFlags(SparseTrainingFlags, PruningFlags, DistillationFlags, StageFlags):
    """What the code in `common` reads: a script's flags, and the defaults of those that it does not take."""
