"""Any torch optimizer on sharded weights, with masks and learned scales, through checkpoints."""

import json
import shutil

import pytest
import tiny
import torch
from running import log, run
from stages import differing, keywords, stage, tensors
from transformers import AutoModelForCausalLM

# LBFGS needs a closure, and SparseAdam sparse gradients.
NAMES = [name for name in torch.optim.__all__ if name[0].isupper() and name not in ("Optimizer", "LBFGS", "SparseAdam")]
MOVED = ["Adagrad", "NAdam", "Muon", "Adafactor"]  # state in shards, with counters beside it, and with an owner
# One job takes every optimizer in turn, since starting ranks costs more than these runs do.
SCRIPT = """
import json, sys, torch, common, qat

def train(name, **keywords):
    run = common.open_run(common.parse_flags(qat.Flags, **keywords))
    model = common.load_model(run)
    matrices, *others = common.parameter_groups(run, model)
    options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    if name in ("Adadelta", "Adafactor", "ASGD", "SGD", "Muon", "RAdam"):  # their steps would leave a scale as rounded
        others[-1]["lr"] *= 200
    optimizers = [getattr(torch.optim, name)([matrices] + others * (name != "Muon"), **options)]
    optimizers += [torch.optim.SGD(others, momentum=0.9)] * (name == "Muon")
    for step in common.steps(run, model, optimizers):
        for batch in step.batches:
            terms = qat.loss(model, batch)
            terms["loss"].backward()
            step.record(terms)
        is_finite = step.clip_gradients()
        for optimizer in optimizers:
            if is_finite:
                optimizer.step()
            optimizer.zero_grad()
    common.save(run, model)

common.launch(lambda: [train(**job) for job in json.loads(sys.argv[1])])
"""


@pytest.fixture(params=[[*MOVED, "AdamW", "Rprop"], NAMES], ids=["kinds", "all"])
def chosen(request):
    return request.param


@pytest.fixture
def runs(chosen, text, tmp_path_factory):
    """Each optimizer's run on two ranks, and that run resumed from its middle on two and on three."""
    folder = tmp_path_factory.mktemp("optimizers")
    model = tiny.make_model(folder / "model", num_hidden_layers=1)
    stage("calibrate", model, text, folder / "start", "--quant_cfg", "INT8_W", "--sparsity", "2:4", "--bf16", "false")
    (folder / "mine.py").write_text(SCRIPT)
    flags = {"max_steps": 5, "save_steps": 3, "learning_rate": 3e-3, "scale_learning_rate": 0.05, "do_eval": False}

    def train(kind, ranks, names):
        jobs = [keywords(folder / "start", text, folder / f"{name}-{kind}", name=name, **flags) for name in names]
        run(folder / "mine.py", json.dumps(jobs, default=str), ranks=ranks)

    train("whole", 2, chosen)
    for kind, ranks, names in (("resumed", 2, chosen), ("moved", 3, MOVED)):
        for name in names:
            finished = shutil.ignore_patterns("nanoqat.json", "model.safetensors")
            shutil.copytree(folder / f"{name}-whole", folder / f"{name}-{kind}", ignore=finished)
        train(kind, ranks, names)
    return folder


def test_each_trains_keeps_the_masks_and_resumes_bit_for_bit(runs, chosen):
    assert {"Muon", "Adafactor", "AdamW", "Rprop"} < set(NAMES)
    start = tensors(runs / "start")
    for name in chosen:
        whole = runs / f"{name}-whole"
        assert not differing(whole, runs / f"{name}-resumed"), name
        changed, stored = differing(runs / "start", whole), tensors(whole)
        assert any(key.endswith("up_proj.weight") for key in changed), name
        assert any(key.endswith(".scale") for key in changed), name
        for key in (key for key in start if key.endswith(".mask")):
            assert key not in changed and not stored[key.replace(".mask", ".weight")][~start[key]].any(), name
    for name in MOVED:
        here, there = ([line["loss"] for line in log(runs / f"{name}-{kind}")] for kind in ("whole", "moved"))
        assert there == pytest.approx(here, rel=2e-4), name


def test_one_that_mixes_a_matrix_takes_the_steps_that_it_takes_in_plain_torch(llama, scored, scored_rows, tmp_path):
    (tmp_path / "mine.py").write_text(SCRIPT)
    flags = {"max_steps": 3, "learning_rate": 0.02, "per_device_train_batch_size": 16, "max_grad_norm": 0}
    flags |= {"bf16": False, "do_eval": False, "lr_scheduler_type": "constant", "name": "Adafactor"}
    run(tmp_path / "mine.py", json.dumps([keywords(llama, scored, tmp_path / "out", **flags)], default=str), ranks=3)

    model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    optimizer = torch.optim.Adafactor(model.parameters(), lr=0.02)
    for _ in range(3):
        sums = [model(torch.tensor([row]), labels=torch.tensor([row])).loss * (len(row) - 1) for row in scored_rows]
        (sum(sums) / sum(len(row) - 1 for row in scored_rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
    for name, trained in tensors(tmp_path / "out").items():
        torch.testing.assert_close(trained, model.state_dict()[name], atol=1e-5, rtol=1e-4)
