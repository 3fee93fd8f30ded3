"""One run of one peer, in the peers' environment. Other benchmarks call this; it imports nothing of nanoqat.

    python benchmarks/peers.py '{"method": "autoround", "model": ..., "tokens": ..., "output": ..., ...}'

It writes `figures.json` to the output folder, and beside it a model that transformers loads if `save` is set.
"""

import json
import sys
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Emulated bfloat16 is several times slower than float32, so on such a CPU the peers compute in float32.
# oneDNN's own test will not do: it also passes where AVX-512 merely emulates it.
HAS_BF16 = DEVICE == "cuda" or any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
FROZEN_DTYPE = torch.bfloat16 if HAS_BF16 else torch.float32


def load(job, dtype):
    model = AutoModelForCausalLM.from_pretrained(job.model, dtype=dtype).to(DEVICE)
    model.config.use_cache = False
    return model


def autocast():
    return torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_BF16)


def equally_long(rows):
    """Each row, continued by those after it. AutoRound would pad short rows, and count the padding in its loss."""
    length = max(map(len, rows))
    return [list(islice(chain(*rows[index:], *rows[:index]), length)) for index in range(len(rows))]


def llm_compressor(job, tokens):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.autoround import AutoRoundModifier
    from llmcompressor.modifiers.gptq import GPTQModifier
    from llmcompressor.modifiers.qad import QADModifier

    def scheme(**more):
        weights = {"num_bits": job.bits, "type": "int", "strategy": "group", "group_size": job.group_size, **more}
        return {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}

    if job.method == "autoround":
        recipe = [AutoRoundModifier(iters=job.autoround_steps, batch_size=job.batch_size, **scheme())]
    else:
        recipe = [GPTQModifier(**scheme(observer="imatrix_mse"))]
        # imatrix_mse cannot observe a second time, so its scales stay.
        recipe += [QADModifier(lr=job.rate, reobserve_weights=False)] if job.method == "block_qad" else []
    rows, model = tokens["calibration"], load(job, FROZEN_DTYPE)
    rows = equally_long(rows) if job.method == "autoround" else rows
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(job.model),
        recipe=recipe,
        dataset=Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]}),
        num_calibration_samples=len(rows),
        max_seq_length=max(map(len, rows)),
        pipeline="sequential",
        # AutoRound keeps the quantized blocks' outputs itself. This gives it the original's as targets, a pass sooner.
        propagate_error=job.method != "autoround",
    )
    model.save_pretrained(job.output, save_compressed=True)


def autoround_at_its_best(job, tokens):
    """By the auto_round package itself, since llm-compressor does not pass `enable_alg_ext` on."""
    from auto_round import AutoRound

    rows, model = equally_long(tokens["calibration"]), load(job, FROZEN_DTYPE)
    data = {"dataset": [torch.tensor([row]) for row in rows], "nsamples": len(rows), "seqlen": len(rows[0])}
    settings = {"bits": job.bits, "group_size": job.group_size, "iters": job.autoround_steps, "batch_size": 8}
    tuner = AutoRound(model, AutoTokenizer.from_pretrained(job.model), enable_alg_ext=True, **settings, **data)
    tuner.quantize()[0].save_pretrained(job.output)  # its layers then hold the rounded values


def with_modelopt(model, job, tokens):
    """Returns the function that leaves the rounded weights in the model's layers."""
    import modelopt.torch.quantization as mtq

    rules = [
        {"quantizer_name": "*", "enable": False},
        {"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": job.bits, "block_sizes": {-1: job.group_size}}},
    ]
    if job.int8_inputs:
        per_token = {"num_bits": 8, "type": "dynamic", "block_sizes": {-1: None}}
        rules.append({"quantizer_name": "*input_quantizer", "cfg": per_token})
    rules.append({"quantizer_name": "*lm_head*", "enable": False})

    def calibrate(model):
        for row in tokens["calibration"][: 1 if job.calibration == "max" else None]:
            with autocast():
                model.get_decoder()(torch.tensor([row], device=DEVICE))

    mtq.quantize(model, {"quant_cfg": rules, "algorithm": job.calibration}, calibrate)

    def rounded(layer):
        factors = layer.input_quantizer.pre_quant_scale  # AWQ's, which the layer applies to its input
        return layer.weight_quantizer(layer.weight) * (1 if factors is None else factors)

    return rounded


def with_torchao(model, job, _tokens):
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    weights = IntxFakeQuantizeConfig(getattr(torch, f"int{job.bits}"), group_size=job.group_size)
    inputs = IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False) if job.int8_inputs else None
    quantize_(model.get_decoder(), QATConfig(activation_config=inputs, weight_config=weights, step="prepare"))
    return lambda layer: layer.weight_fake_quantizer(layer.weight)


def padded(documents):
    """A step's documents as these libraries' examples batch them: one a row, padded to the longest."""
    length = max(len(document["input_ids"]) for document in documents)

    def column(values, padding):
        return torch.tensor([row + [padding] * (length - len(row)) for row in values], device=DEVICE)

    ids, labels = ([document[key] for document in documents] for key in ("input_ids", "labels"))
    return column(ids, 0), column(labels, -100), column([[True] * len(row) for row in ids], False)


def forward_kl(logits, teacher_logits):
    """What ModelOpt's LogitsDistillationLoss computes."""
    return F.kl_div(logits.float().log_softmax(-1), teacher_logits.float().softmax(-1), reduction="batchmean")


def label_loss(logits, labels):
    return F.cross_entropy(logits.float(), labels)


def train(job, tokens):
    """The loop that transformers' Trainer would run: float32 masters, fused AdamW, clipping, a linear decay."""
    model, prepare = load(job, torch.float32), {"modelopt": with_modelopt, "torchao": with_torchao}.get(job.method)
    rounded = prepare(model, job, tokens) if prepare else None
    teacher = load(job, FROZEN_DTYPE).requires_grad_(False) if job.distil else None
    compute_loss = forward_kl if teacher else label_loss
    if job.compile:
        compute_loss = torch.compile(compute_loss)
        for module in [*model.modules(), *(teacher.modules() if teacher else [])]:
            if type(module).__name__ in model._no_split_modules:  # a block
                module.compile()
    optimizer = torch.optim.AdamW(model.train().parameters(), job.rate, weight_decay=0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, getattr(job, "warmup_steps", 0), job.steps)

    for documents in tokens["steps"][: job.steps]:
        ids, labels, real = padded(documents)
        rows = slice(None) if real.all() else real.flatten()  # padding comes last, so attention needs no mask
        with autocast():
            targets = teacher(ids).logits.flatten(0, 1)[rows] if teacher else F.pad(labels[:, 1:], (0, 1), value=-100)
            loss = compute_loss(model(ids).logits.flatten(0, 1)[rows], targets if teacher else targets.flatten()[rows])
        del targets
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"loss {loss.item():.4f}", flush=True)

    if job.save:
        plain, layers = load(job, torch.float32), dict(model.named_modules())
        with torch.no_grad():
            for name, parameter in plain.named_parameters():
                layer = layers[name.rpartition(".")[0]]
                is_rounded = isinstance(layer, torch.nn.Linear) and name.endswith("weight") and "lm_head" not in name
                parameter.copy_(rounded(layer) if is_rounded else model.get_parameter(name))
        plain.save_pretrained(job.output)


def peak_bytes():
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated()
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


if __name__ == "__main__":
    job = SimpleNamespace(**json.loads(sys.argv[1]))
    torch.manual_seed(0)
    method = llm_compressor if job.method in ("gptq", "autoround", "block_qad") else train
    method = autoround_at_its_best if job.method == "autoround_best" else method
    method(job, json.loads(Path(job.tokens).read_text()))
    if job.save:
        AutoTokenizer.from_pretrained(job.model).save_pretrained(job.output)
    Path(job.output, "figures.json").write_text(json.dumps({"peak_gb": peak_bytes() / 1e9}))
