"""The losses that never hold all logits, against those that do."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import common
from common.model.batch import Document, make_batch
from common.model.language_model import Head, LogitTransform
from common.system.device import LOGITS_PER_CHUNK


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 3.0), LogitTransform(soft_cap=2.0)])
@pytest.mark.parametrize(("temperature", "share"), [(1.0, 0.0), (2.5, 0.3)])
def test_chunked_losses_and_gradients_equal_the_plain_formulas(transform, temperature, share, monkeypatch):
    monkeypatch.setitem(LOGITS_PER_CHUNK, "cpu", 7 * 50)
    torch.manual_seed(0)
    ids = np.random.RandomState(0).randint(45, size=23)
    labels = np.where(np.arange(23) % 3 == 0, -100, ids)
    batch = make_batch([[Document(ids[:9], labels[:9]), Document(ids[9:], labels[9:])]])
    batch.step_tokens, batch.step_labels = 23, len(batch.labelled)
    ours = hidden, weight, bias = [torch.randn(shape, requires_grad=True) for shape in ((23, 8), (50, 8), (50,))]
    student = common.Output(hidden, Head(weight, bias, transform), [])
    teacher = common.Output(torch.randn(23, 12), Head(torch.randn(48, 12), None, transform), [])

    def logits(output):
        scaled = (
            F.linear(output.hidden, output.head.weight, output.head.bias) * transform.multiplier / transform.divisor
        )
        return torch.tanh(scaled / 2) * 2 if transform.soft_cap else scaled

    theirs = (logits(teacher) / temperature).softmax(-1)
    kl = (
        F.kl_div((logits(student)[:, :48] / temperature).log_softmax(-1), theirs, reduction="batchmean")
        * temperature**2
    )
    targets = torch.tensor([*labels[1:9], -100, *labels[10:], -100])
    on_labels = F.cross_entropy(logits(student), targets)
    terms = common.distillation_loss(student, teacher, batch, common.DistillationFlags(None, temperature, share))
    assert [terms["distill_loss"].item(), terms["label_loss"].item()] == pytest.approx(
        [kl.item(), on_labels.item()], rel=1e-5
    )
    for chunked, plain in (
        (terms["loss"], (1 - share) * kl + share * on_labels),
        (common.label_loss(student, batch), on_labels),
    ):
        torch.testing.assert_close(chunked, plain)
        torch.testing.assert_close(
            torch.autograd.grad(3 * chunked, ours), torch.autograd.grad(3 * plain, ours, retain_graph=True)
        )
