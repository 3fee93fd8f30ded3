"""Each setting is decided once: the script's default, then --config, then the command line."""

import json
from dataclasses import FrozenInstanceError, make_dataclass

import pytest
from stages import keywords, stage

import common
import qad
import sparse_finetune

OWN = {"learning_rate": 7e-4, "scale_learning_rate": 1e-4, "load_best_model_at_end": False}


def decided(flags_class, model, out, **given):
    flags = common.parse_flags(
        flags_class, **keywords(model, None, out, train_size=4, eval_size=1, load_best_model_at_end=None, **given)
    )
    return common.open_run(flags).flags


@pytest.mark.parametrize("lora", [False, True])
def test_a_copys_own_defaults_are_never_replaced(lora, llama, tmp_path):
    fields = [(name, type(value), common.flag(value, "mine")) for name, value in OWN.items()]
    mine = make_dataclass("Flags", fields, bases=(qad.Flags,))
    for name, flags_class in (("mine", mine), ("stock", qad.Flags)):
        flags = decided(flags_class, llama, tmp_path / name, quant_cfg="INT4_W", lora=lora)
        stock = [3e-4, 5e-4, True] if lora else [3e-5, 4e-4, True]
        assert [getattr(flags, key) for key in OWN] == (list(OWN.values()) if name == "mine" else stock)
    with pytest.raises(FrozenInstanceError):
        flags.learning_rate = 1


@pytest.mark.parametrize(
    ("given", "rate", "block_weight"),
    [
        ({}, 0.04 / 64, 0),
        ({"teacher_model": "self"}, 5e-4, 16),
        ({"teacher_model": "self", "lora": True}, 3e-4, 16),
        ({"teacher_model": "self", "learning_rate": 1e-4, "block_loss_weight": 0}, 1e-4, 0),
    ],
)
def test_defaults_follow_other_flags_unless_given(given, rate, block_weight, llama, tmp_path):
    flags = decided(sparse_finetune.Flags, llama, tmp_path / "out", sparsity="2:4", **given)
    assert (flags.learning_rate, flags.block_loss_weight) == (rate, block_weight)


def test_the_first_screen_is_what_a_person_checks_and_run_json_has_the_rest(llama, text, tmp_path):
    said = stage("qat", llama, text, tmp_path / "out", "--quant_cfg", "INT4_W", "--max_steps", 2, "--seed", 3).stdout
    screen = said.partition("run.json")[0]
    for words in (
        f"Model: {llama}",
        "INT4_W, calibrated by gptq",
        "Training data:",
        "2 steps of 4 sequences",
        "--seed 3",
    ):
        assert words in screen
    assert len(screen.splitlines()) < 22 and "adam_beta1" not in screen
    settings = json.loads((tmp_path / "out/run.json").read_text())
    assert (settings["calib_algorithm"], settings["adam_beta1"]) == ("gptq", 0.9)
