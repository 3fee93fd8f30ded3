"""The core by itself: calibration and the loop, given tensors and small settings, with no flags and no files."""

import itertools

import numpy as np
import pytest
import torch

import common
from common.calibration.options import Calibration
from common.calibration.sequential import calibrate_blocks
from common.model.batch import Document
from common.model.sharding import LoadOptions, TrainOptions, load_sharded
from common.quant.formats import Spec
from common.quant.plan import Plan
from common.storage.hub import Access, empty_model
from common.storage.model_folder import open_model
from common.storage.stage_files import with_fresh_tensors
from common.system.ranks import joined
from common.training.learning_rates import Rates, grouped_parameters
from common.training.loop import Progress, Training, training_steps


@joined()
def test_a_model_is_calibrated_and_trained_at_the_groups_rates(llama):
    source = open_model(str(llama), Access())
    plan = Plan(weights=dict.fromkeys(source.projections, Spec("INT4", "group", 32)))
    ids, calibrated = np.random.RandomState(0).randint(300, size=(8, 32)), {}
    read, plain = (
        with_fresh_tensors(source.read, Plan(), plan, source.layer_infos, 0),
        empty_model(source.config, Access()),
    )
    for _, tensors, _ in calibrate_blocks(plain, plan, read, [torch.from_numpy(ids)], Calibration("gptq")):
        calibrated |= {name: tensor.clone() for name, tensor in tensors.items()}

    read = with_fresh_tensors(calibrated.get, plan, plan, source.layer_infos, 0)
    model = load_sharded(empty_model(source.config, Access()), plan, read, LoadOptions(), TrainOptions())
    optimizer = torch.optim.Adam(grouped_parameters(model, Rates(1e-3, 1e-3, scales=6e-3), decay=0))
    data = itertools.repeat((0, [[[Document(row, row)] for row in ids]]))
    how, lines, rates = Training(steps=8, schedule="constant"), [], []
    for step in training_steps(model, [optimizer], data, how, Progress(), lambda _, line: lines.append(line)):
        loss = common.label_loss(model(step.batches[0]), step.batches[0])
        loss.backward()
        step.record({"loss": loss})
        assert step.clip_gradients()
        rates.append([group["lr"] * 1000 for group in optimizer.param_groups])
        optimizer.step()
        optimizer.zero_grad()

    assert np.array(rates) == pytest.approx(np.array([[1, 1, 1, 6]] * 8))
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.5
