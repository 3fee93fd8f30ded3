"""A model that brings its own Python code, and that puts tokens of its own before each row, as Hymba does."""

import json

import pytest
import tiny
from running import metrics
from stages import assert_refused, export, plain_loss, stage
from transformers import AutoModelForCausalLM

CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

class PrefacedConfig(LlamaConfig):
    model_type = "prefaced"

class PrefacedModel(LlamaModel):
    def forward(self, input_ids, attention_mask=None, **_):
        preface = torch.arange(5, 8, device=input_ids.device).expand(len(input_ids), -1)
        if attention_mask is not None:
            attention_mask = torch.cat([torch.ones_like(preface), attention_mask], 1)
        output = super().forward(torch.cat([preface, input_ids], 1), attention_mask, use_cache=False)
        output.last_hidden_state = output.last_hidden_state[:, 3:]
        return output

class PrefacedForCausalLM(LlamaForCausalLM):
    config_class = PrefacedConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = PrefacedModel(config)
        self.post_init()
"""


@pytest.fixture
def prefaced(tmp_path):
    folder = tiny.make_model(tmp_path / "model")
    (folder / "prefaced.py").write_text(CODE)
    classes = {"AutoConfig": "prefaced.PrefacedConfig", "AutoModelForCausalLM": "prefaced.PrefacedForCausalLM"}
    own = {"model_type": "prefaced", "architectures": ["PrefacedForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    return folder


def test_its_code_runs_only_when_trusted(prefaced, text, tmp_path):
    assert_refused(
        stage("calibrate", prefaced, text, tmp_path / "out", "--quant_cfg", "INT4_W", ok=False), "--trust_remote_code"
    )


def test_it_is_reconstructed_and_served_as_it_was_scored(prefaced, much_text, scored, scored_rows, tmp_path):
    flags = ("--quant_cfg", "INT3_W", "--calib_size", 800, "--own_text_share", 0, "--eval_dataset", scored)
    for name in ("gptq", "reconstruct"):
        stage(
            "calibrate", prefaced, much_text, tmp_path / name, *flags, "--calib_algorithm", name, "--trust_remote_code"
        )
    figures = metrics(tmp_path / "reconstruct")
    assert figures["final"]["kl"] < metrics(tmp_path / "gptq")["final"]["kl"]

    exported = export(tmp_path / "reconstruct", tmp_path / "export", "--trust_remote_code")
    for folder, key in ((prefaced, "original"), (exported, "final")):
        model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        assert plain_loss(model, scored_rows) == pytest.approx(figures[key]["loss"], rel=2e-3)
