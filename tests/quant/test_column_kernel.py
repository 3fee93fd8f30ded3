"""The solver's GPU kernel, in Triton's interpreter."""

import pytest
import torch
from problems import SPECS, problem

from common.quant import column_loop
from common.quant.column_loop import Rounder, round_by_loop, sample_problems
from common.quant.formats import FORMATS
from common.quant.gptq import factorize
from common.quant.quantizers import expand_scales
from common.quant.scale_search import find_scales

pytest.importorskip("triton")
from common.quant import column_kernel

WHERE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def assert_same(weight, influence, rounder, before):
    def there(each):
        return each.to(WHERE) if isinstance(each, torch.Tensor) else each

    found = column_kernel.round_by_kernel(there(weight), there(influence), Rounder(*map(there, rounder)), there(before))
    for one, other in zip(found, round_by_loop(weight, influence, rounder, before), strict=True):
        assert torch.equal(one.cpu(), other)


@pytest.mark.parametrize("name", [*FORMATS, None])
def test_every_format_gives_the_plain_loops_numbers(name):
    plain, _ = sample_problems(torch.float32, FORMATS.get(name), torch.device("cpu"))
    _, with_all = sample_problems(torch.bfloat16, FORMATS.get(name), torch.device("cpu"))
    assert_same(*plain)
    assert_same(*with_all)


@pytest.mark.parametrize("spec", SPECS, ids=str)
def test_a_whole_batch_of_a_real_problem_gets_the_same_codes(spec):
    weight, hessian = problem(0)
    scales = find_scales(weight, spec, hessian.diagonal())[:2]
    spread = [each if each is None else expand_scales(each, spec, weight.shape).T[None, :128, :32] for each in scales]
    cholesky = factorize(hessian, 0.01, None).cholesky[:, :128, :128]
    influence = cholesky / cholesky.diagonal(dim1=1, dim2=2)[..., None]
    assert_same(weight.float().T[None, :128, :32], influence, Rounder(weight.dtype, None, spec.grid, *spread), None)


@pytest.mark.parametrize("name", ["INT4", "NVFP4", "IQ4_NL"])
def test_ties_go_the_same_way(name):
    ties = torch.arange(-256, 256).view(1, 4, 128) / (2 if name == "IQ4_NL" else 4)
    rounder = Rounder(torch.float32, None, FORMATS[name], torch.ones_like(ties), None)
    assert_same(ties, torch.zeros(1, 4, 4), rounder, None)


def test_the_check_at_start_up_turns_a_wrong_kernel_away(monkeypatch, capsys):
    check = column_loop._kernel_is_right.__wrapped__
    assert check(torch.bfloat16, FORMATS["INT4"], WHERE)

    def with_another_grid(weight, influence, rounder, before):
        return round_by_loop(weight, influence, rounder._replace(grid=FORMATS["INT5"]), before)

    monkeypatch.setattr(column_kernel, "round_by_kernel", with_another_grid)
    assert not check(torch.bfloat16, FORMATS["INT4"], WHERE)
    assert "kernel is not used" in capsys.readouterr().err
