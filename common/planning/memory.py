"""Estimate the memory that a run needs, from the model's shapes alone.

The factors were fitted to the allocator's peaks at full size: `python -m benchmarks.sizing_table` compares the two.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from ..calibration.algorithms import algorithm_named
from ..calibration.observers import experts_at_once
from ..calibration.output_hessian import output_hessian_bytes
from ..calibration.sensitivity import TOKENS_FOR_SENSITIVITY
from ..model.architecture import describe_layers, find_blocks, text_size
from ..model.probes import may_use_varlen_attention
from ..quant.coordinate_descent import COLUMNS_PER_PRODUCT
from ..quant.formats import Shape
from ..quant.plan import LayerInfo, Plan
from ..system.device import LOGITS_PER_CHUNK
from ..system.machine import Machine


class Sizes:
    """Counts the parameters and activations of a transformers model that has no weights."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config.get_text_config()
        self.vocabulary: int = self.config.vocab_size
        self.width = self.setting("hidden_size", model.get_input_embeddings().weight.shape[-1])
        self.itemsize: int = model.config.dtype.itemsize
        self.layers = describe_layers(model)
        self.of_layer = {name: math.prod(info.shape) for name, info in self.layers.items()}
        stack, blocks = find_blocks(model)
        per_block = [sum(parameter.numel() for parameter in block.parameters()) for block in blocks]
        self.blocks = len(blocks)
        self.total = text_size(model)
        self.largest_block = max(per_block)
        self.outside_blocks = self.total - sum(parameter.numel() for parameter in blocks.parameters())
        prefix = f"{stack}.{per_block.index(self.largest_block)}."
        self.in_block = {name: info for name, info in self.layers.items() if name.startswith(prefix)}
        self.largest_layer = max((self.of_layer[name] for name in self.in_block), default=0)

    def setting(self, name: str, default: int) -> int:
        """Return a number from the config. Where the layers differ, it is their largest."""
        configs = self.config.per_layer_config if getattr(self.config, "is_heterogeneous", False) else [self.config]
        values = [getattr(config, name, None) for config in configs]
        return max((value for value in values if isinstance(value, int) and value), default=default)

    def calls_per_token(self, info: LayerInfo) -> int:
        return self.setting("num_experts_per_tok", 1) if info.kind == "expert" else 1

    @cached_property
    def activations(self) -> int:
        """The bytes of one token's inputs and outputs, in all the layers of a block."""
        return self.itemsize * sum(sum(info.shape[-2:]) * self.calls_per_token(info) for info in self.in_block.values())

    @cached_property
    def has_varlen_attention(self) -> bool:
        return may_use_varlen_attention(self.model)


@dataclass(frozen=True)
class Workload:
    """Each field means what the setting of its name means."""

    do_train: bool
    do_eval: bool
    per_device_train_batch_size: int
    per_device_eval_batch_size: int
    global_batch_size: int
    recomputed_blocks: int
    streams_blocks: bool
    cpu_offload: bool
    scale_learning_rate: float
    calib_algorithm: str | None
    target_size: str | None
    attn_implementation: str | None
    torch_compile: bool


class Job(NamedTuple):
    model: Sizes
    teacher: Sizes | None
    plan: Plan
    length: int  # of the longest sequence
    calibration_tokens: int  # on all ranks; 0 if nothing is calibrated
    packed_length: int | None = None  # of the longest training sequence, where small steps keep those shorter


class Needs(NamedTuple):
    """One rank's memory in each phase, in bytes."""

    calibrating: float
    evaluating: float
    training: float
    on_host: float  # calibration's activations, or what --cpu_offload keeps there

    @property
    def peak(self) -> float:
        return max(self.calibrating, self.evaluating, self.training)


def estimate(job: Job, work: Workload, machine: Machine) -> Needs:
    model = job.model
    trained = trained_numbers(job, work)
    of_teacher = job.teacher.total * job.teacher.itemsize if job.teacher else 0
    at_rest = (frozen_bytes(job, work) + 4 * trained + of_teacher) / machine.shards
    if work.streams_blocks and not work.do_train:
        at_rest = 0
    of_original = 0.0
    if work.do_eval and not job.teacher and not work.streams_blocks:  # it is freed before the first step
        of_original = model.total * model.itemsize / machine.shards
    moments = 8 * trained / machine.shards
    gradients = 4 * trained / machine.shards

    offloaded = 0.0
    if work.cpu_offload and machine.kind != "cpu":
        offloaded = at_rest + max(moments + gradients, of_original)
        at_rest = of_original = moments = gradients = 0

    saving = moments + _to_derive_a_weight(job)
    evaluating = at_rest + max(max(of_original, moments) + _to_evaluate(job, work, machine), saving)
    training = at_rest + moments + _to_step(job, work, machine, gradients) if work.do_train else 0
    calibrating = activations_on_host = 0.0
    if job.calibration_tokens:
        calibrating = _to_calibrate(job, work.calib_algorithm, machine)
        if work.target_size:
            calibrating = max(calibrating, _to_calibrate(job, "gptq", machine), _to_measure_sensitivity(job, machine))
        streams = 4 if algorithm_named(work.calib_algorithm).reconstructs else 1  # both models', and two targets
        activations_on_host = streams * job.calibration_tokens / machine.ranks * model.width * model.itemsize
    return Needs(calibrating, evaluating, training, max(activations_on_host, offloaded))


def _scales(job: Job) -> int:
    return sum(math.prod(spec.scale_shape(job.model.layers[name].shape)) for name, spec in job.plan.weights.items())


def trained_numbers(job: Job, work: Workload) -> int:
    """Count the trained parameters. Each has a float32 master, a gradient and two moments."""
    if not work.do_train:
        return 0
    weights = job.plan.adapter_size(job.model.layers) or job.model.total
    return weights + (_scales(job) if work.scale_learning_rate else 0)


def stored_bytes(job: Job) -> float:
    """Return the size of the weights, scales and masks, as a stage stores them."""
    model, plan = job.model, job.plan
    size: float = (model.total + _scales(job)) * model.itemsize + sum(model.of_layer[name] for name in plan.masks)
    if plan.packed:
        size -= sum(model.of_layer[name] * (model.itemsize - spec.grid.bits / 8) for name, spec in plan.weights.items())
    return size


def frozen_bytes(job: Job, work: Workload) -> float:
    trains_weights = work.do_train and not job.plan.adapter
    return stored_bytes(job) - (job.model.total * job.model.itemsize if trains_weights else 0)


def gathered_bytes(model: Sizes, machine: Machine) -> float:
    """Return what FSDP2 gathers: all outside the blocks, and a block with its buffer and the next one's."""
    blocks = 3 if machine.shards > 1 else 1
    return (model.outside_blocks + blocks * model.largest_block) * model.itemsize


def _beside_the_blocks(job: Job, other: Sizes | None) -> int:
    """Return a fake-quantized head and embedding, and what stays gathered of a teacher or an original."""
    of_the_other = other.outside_blocks * other.itemsize if other else 0
    return 2 * _largest_outside_blocks(job) * job.model.itemsize + of_the_other


def _logits(model: Sizes, tokens: int, machine: Machine) -> int:
    return min(tokens * model.vocabulary, LOGITS_PER_CHUNK[machine.kind])


def _attention_masks(job: Job, work: Workload, tokens: int) -> int:
    """Return what one block's attention takes beyond its activations, where it has no kernel for packed documents."""
    model = job.model
    if model.has_varlen_attention and work.attn_implementation not in ("eager", "sdpa"):
        return 0
    squares = 1
    if "eager" in (work.attn_implementation, model.model.config._attn_implementation):  # it keeps each head's weights
        squares += 3 * model.setting("num_attention_heads", 0)
    return tokens * job.length * model.itemsize * squares


def _to_derive_a_weight(job: Job) -> int:
    """Return the float32 copies that unpacking a weight, merging an adapter or saving a layer makes."""
    return 20 * max(job.model.largest_layer, _largest_outside_blocks(job))


def _largest_outside_blocks(job: Job) -> int:
    """Return the size of the embedding or the head, if one is quantized."""
    model = job.model
    sizes = [model.of_layer[name] for name in job.plan.weights if model.layers[name].role in ("embedding", "head")]
    return max(sizes, default=0)


def _to_evaluate(job: Job, work: Workload, machine: Machine) -> float:
    model = job.model
    tokens = work.per_device_eval_batch_size * job.length
    forward = tokens * model.activations + _attention_masks(job, work, tokens)
    is_one_kernel = work.torch_compile and not (job.plan.adapter or job.plan.packed)
    weight = 2 * model.largest_layer * model.itemsize if is_one_kernel else _to_derive_a_weight(job)
    working = max(forward + weight, 10 * _logits(model, tokens, machine))
    return gathered_bytes(model, machine) + _beside_the_blocks(job, job.teacher or model) + working


def _to_step(job: Job, work: Workload, machine: Machine, gradients: float) -> float:
    """Return a step's peak. Activations are at their most after the forward pass, and gradients after the backward."""
    model, plan = job.model, job.plan
    sequences = math.ceil(work.global_batch_size / machine.ranks)
    tokens = min(work.per_device_train_batch_size, sequences) * min(job.packed_length or job.length, job.length)
    quantized_inputs = [info for name, info in model.in_block.items() if name in plan.inputs]
    per_token = 1.3 * model.activations  # norms and activation functions keep some more
    per_token += model.itemsize * sum(info.shape[-1] * model.calls_per_token(info) for info in quantized_inputs)
    of_a_block = tokens * per_token + _attention_masks(job, work, tokens)
    weights_of_a_block = 2 * model.largest_block * model.itemsize  # cast, and fake-quantized
    of_a_kept_block = of_a_block + (weights_of_a_block if machine.ranks == 1 and not plan.adapter else 0)
    # A recomputed block's activations take the place of a later block's, if one kept any.
    kept = max((model.blocks - work.recomputed_blocks) * of_a_kept_block, of_a_block)
    kept += work.recomputed_blocks * tokens * model.width * model.itemsize

    gathered = gathered_bytes(model, machine) + _beside_the_blocks(job, job.teacher)
    gathered += job.teacher.largest_block * job.teacher.itemsize if job.teacher else 0  # its buffer for gathering
    if plan.adapter:
        backward = max(weights_of_a_block, _to_derive_a_weight(job))
        head_gradient = last_exchange = 0
    else:  # a unit's gradients are whole, and are copied to float32 for the exchange
        backward = weights_of_a_block + model.largest_block * (model.itemsize + 4)
        head_gradient = model.vocabulary * model.width * model.itemsize
        last_exchange = model.outside_blocks * (model.itemsize + 4)
    logits = (14 if job.teacher else 8) * _logits(model, tokens, machine)
    after_forward = kept + max(logits, backward) + head_gradient
    if sequences > work.per_device_train_batch_size:  # an earlier batch has left its gradients
        after_forward += gradients
    after_backward = gradients + max(of_a_block + backward + head_gradient, last_exchange)
    return gathered + max(after_forward, after_backward)


def _to_calibrate(job: Job, algorithm: str | None, machine: Machine) -> float:
    """Return the peak of a pass that holds the embedding, the head, two blocks, and the statistics of one."""
    model, method = job.model, algorithm_named(algorithm)
    held = (model.outside_blocks + 2 * model.largest_block) * model.itemsize
    shapes = Counter(info.shape for info in model.in_block.values())  # layers of one shape may be solved as one
    has_hessians = method.solves_codes or bool(job.plan.masks)
    hessians = {shape: has_hessians * _matrices_at_once(shape) * shape[-1] ** 2 for shape in shapes}
    ranks_share_rows = not job.plan.masks and all(spec.scales_within_rows for spec in job.plan.weights.values())
    peaks: list[float] = [44 * _largest_outside_blocks(job)]
    for shape, layers in shapes.items():
        *experts, rows, columns = shape
        # Reconstruction observes a few layers at a time, and the other methods a whole block.
        observed = [other for other in shapes if other[-1] == columns or not method.reconstructs]
        statistics = 4 * sum(hessians[other] * shapes[other] for other in observed)
        if method.reconstructs and not experts:
            held += layers * output_hessian_bytes(rows)
            statistics += 8 * rows * columns * (rows == model.width)  # the drift that the layer is to correct
        hessian = hessians[shape] / (machine.ranks if experts else 1)  # the ranks share out a layer's experts
        weights = layers * _matrices_at_once(shape) * rows * columns
        summing = 10 * hessians[shape]  # in float64
        factorizing = 13 * hessian
        solving = 4 * hessian + 8 * hessian * min(COLUMNS_PER_PRODUCT / columns, 1)  # its factor, and a part in float64
        solving += 40 * weights / (machine.ranks if experts or ranks_share_rows else 1)
        peaks.append(statistics + max(summing, factorizing, solving))
    return held + max(peaks)


def _matrices_at_once(shape: Shape) -> int:
    return experts_at_once(shape) if len(shape) > 2 else 1


def _to_measure_sensitivity(job: Job, machine: Machine) -> float:
    """Return the peak of a backward pass through a streamed model, beside its streamed original."""
    model = job.model
    tokens = max(min(TOKENS_FOR_SENSITIVITY[machine.kind], job.calibration_tokens), job.length)
    weights = (4 * model.outside_blocks + 4 * model.largest_block) * model.itemsize
    kept = tokens * model.width * model.itemsize * model.blocks
    return weights + kept + 1.5 * tokens * model.activations + 24 * _largest_outside_blocks(job)


def sampling_bytes(model: Sizes, length: int) -> float:
    """Return what it takes to sample one document: its keys and values, and its prompt's activations."""
    heads = model.setting("num_attention_heads", 1)
    head_width = model.setting("head_dim", model.width // heads)
    key_heads = model.setting("num_key_value_heads", heads)
    per_token = 2 * (model.blocks * key_heads + 2 * heads) * head_width + 2 * model.width
    return length * (per_token * model.itemsize + model.activations / 4) + 16 * model.vocabulary
