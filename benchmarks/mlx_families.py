"""Find what mlx-lm gets wrong in each family, and write common/exports/mlx_families.json.

    python benchmarks/mlx_families.py [MODEL_TYPE ...]

A tiny model of each family runs in transformers and in mlx-lm, with the config that export writes. Then each setting
is changed in turn. One after which their logits differ is a setting that mlx-lm ignores. A family whose logits differ
from the start, or whose real export they differ on, is left out, and export then refuses it.
"""

import copy
import json
import os
import pkgutil
import re
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]
os.environ |= {"HF_HUB_OFFLINE": "1", "MLX_DISABLE_COMPILE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

import mlx.core as mx  # noqa: E402
import mlx_lm  # noqa: E402
import shrunk  # noqa: E402
import tiny  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

import calibrate  # noqa: E402
import export  # noqa: E402
from common import UserError  # noqa: E402
from common.exports.mlx_config import FAMILIES, as_mlx_reads  # noqa: E402

IDS = [list(range(5, 29))]
TOLERANCE = 2e-3  # both compute in float32, but mlx-lm approximates some activations
QUICK = {"quant_cfg": "INT8_W", "calib_algorithm": "max", "bf16": False, "do_eval": False, "torch_compile": False}
OF_TRAINING = r"drop|init|_loss|jitter|noise|^use_cache$|^output_|^return_dict$|kernels|^is_(encoder_)?decoder$|_std$"
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 8}
ROPES = {"default": {}, "linear": {"factor": 4.0}, "dynamic": {"factor": 4.0}, "yarn": STRETCHED}
ROPES["llama3"] = STRETCHED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}

# Where the tiny model differs from all published ones in what mlx-lm takes for granted.
AS_PUBLISHED = {kind: {"mlp_layer_types": None} for kind in ("deepseek_v32", "glm4_moe_lite", "glm_moe_dsa")}
AS_PUBLISHED["deepseek_v2"] = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4} | STRETCHED}
AS_PUBLISHED["granitemoehybrid"] = {"layer_types": ["linear_attention", "full_attention"] * 2}
AS_PUBLISHED["lfm2"] = {"layer_types": ["conv", "full_attention"] * 2, "full_attn_idxs": [1, 3]}
AS_PUBLISHED["phimoe"] = {"attention_bias": True, "lm_head_bias": True}
AS_PUBLISHED["granitemoehybrid"] |= {"position_embedding_type": "nope"}
AS_PUBLISHED["gpt_neox"] = {"intermediate_size": 256}


@torch.no_grad()
def difference(folder, model):
    """Return the relative error of the logits that mlx-lm gets from the folder."""
    model.set_attn_implementation("eager")  # the others ignore soft caps
    ours = model(input_ids=torch.tensor(IDS), use_cache=False).logits[0]
    try:
        theirs = mlx_lm.utils.load_model(folder)[0](mx.array(IDS))[0]
        return float((torch.tensor(theirs.tolist()) - ours).norm() / ours.norm())
    except (Exception, SystemExit) as problem:
        print(f"  {type(problem).__name__}: {' '.join(str(problem).split())[:150]}")
        return float("inf")


def error(kind, settings):
    """Return that error for an unquantized model, or None if transformers itself cannot run these settings."""
    with tempfile.TemporaryDirectory() as folder, suppress(Exception):
        model = shrunk.build(kind, copy.deepcopy(settings)).float().eval()
        model.save_pretrained(folder)
        file = Path(folder, "config.json")
        file.write_text(json.dumps(as_mlx_reads(json.loads(file.read_text()), model.config), default=str))
        return difference(Path(folder), model)
    return None


def is_wrong(kind, settings):
    return (error(kind, settings) or 0) > TOLERANCE


def changed(settings, **changes):
    text = settings.get("text_config", settings)
    if changes.get("sliding_window") and "use_sliding_window" in text:  # by itself the window has no effect
        changes |= {"use_sliding_window": True, "max_window_layers": 1, "layer_types": None}
    if "text_config" in settings:
        tie = {key: changes[key] for key in changes.keys() & {"tie_word_embeddings"}}
        return settings | tie | {"text_config": settings["text_config"] | changes}
    return settings | changes


def other_values(text):
    """Yield each setting that may change the logits, with a value that would."""
    for key, value in text.items():
        if re.search(OF_TRAINING, key):
            continue
        if key == "sliding_window":
            yield key, 4
        elif key == "layer_types" and value and len(set(value)) > 1:
            yield key, value[::-1]
        elif isinstance(value, bool):
            yield key, not value
        elif re.search("cap|clip|limit", key) and isinstance(value, float | int | None):
            yield key, 0.1
        elif re.search("eps", key) and isinstance(value, float):
            yield key, 0.01
        elif isinstance(value, float) or (value and re.search("scalar$|multiplier$", key) and isinstance(value, int)):
            yield key, value / 2
        elif re.search("(_act|activation|activation_function)$", key) and isinstance(value, str):
            yield key, "relu"


def with_rope(settings, change, in_all_layers=False):
    """Apply `change` to the RoPE of full attention."""
    rope = settings.get("text_config", settings)["rope_parameters"]
    if "full_attention" not in rope:
        return changed(settings, rope_parameters=change(rope))
    kinds = rope if in_all_layers else ["full_attention"]
    return changed(settings, rope_parameters=rope | {kind: change(rope[kind]) for kind in kinds})


def with_low_theta(rope):
    return rope | {"rope_theta": 50.0}


def of_kind(rope, kind):
    kept = {key: rope[key] for key in rope.keys() & {"partial_rotary_factor", "mrope_section"}}
    return with_low_theta(kept | {"rope_type": kind} | ROPES[kind])


def survey(kind):
    settings = changed(shrunk.small_settings(kind), **AS_PUBLISHED.get(kind, {}))
    if (text := settings.get("text_config", settings)).get("sliding_window"):  # at first, it does not bind
        settings = changed(settings, sliding_window=text.get("max_position_embeddings", 64))
    if (start := error(kind, settings)) is None:
        return None
    if start > TOLERANCE:  # mlx-lm may assume a published model's value, which is not transformers' default
        others = (changed(settings, **{key: new}) for key, new in other_values(settings.get("text_config", settings)))
        if not (settings := next((each for each in others if (error(kind, each) or 1) < TOLERANCE), None)):
            return None
    text = settings.get("text_config", settings)
    assumes = {key: text[key] for key, new in other_values(text) if is_wrong(kind, changed(settings, **{key: new}))}
    found = {"assumes": assumes | dict.fromkeys(assumes.keys() & {"sliding_window", "layer_types"}), "ropes": []}
    if rope := text.get("rope_parameters"):
        own = [each for each in (rope, *rope.values()) if isinstance(each, dict) and "rope_type" in each]
        if is_wrong(kind, with_rope(settings, with_low_theta)):
            found["assumes"]["rope_parameters"] = None  # the same theta in all layers
        if is_wrong(kind, settings := with_rope(settings, with_low_theta, in_all_layers=True)):
            return None
        tried = {name: error(kind, with_rope(settings, lambda rope, name=name: of_kind(rope, name))) for name in ROPES}
        right = {name for name, value in tried.items() if value is not None and value < TOLERANCE}
        found["ropes"] = sorted(right | {each["rope_type"] for each in own})
    return settings, found


def packed_error(kind, settings):
    """Return the relative error in mlx-lm of a real INT8 export, or None if the scripts refuse to make one."""
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), shrunk.build(kind, copy.deepcopy(settings)).float().eval()
        model.save_pretrained(folder / "model")
        tiny.make_tokenizer().save_pretrained(folder / "model")
        rows = tiny.write_jsonl(folder / "rows.jsonl", [{"input_ids": IDS[0]}])
        try:
            with redirect_stdout(sys.stderr):
                calibrate.main(model_name_or_path=folder / "model", output_dir=folder / "stage", dataset=rows, **QUICK)
                for layout in ("mlx", "bf16"):
                    export.main(model_name_or_path=folder / "stage", output_dir=folder / layout, format=layout)
        except UserError as refusal:
            print(f"  not packed: {refusal}")
            return None
        return difference(folder / "mlx", type(model).from_pretrained(folder / "bf16"))


def write(families):
    lines = [f" {json.dumps(kind)}: {json.dumps(found)}" for kind, found in sorted(families.items()) if found]
    FAMILIES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    transformers.logging.set_verbosity_error()
    in_mlx = {module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)} | {*mlx_lm.utils.MODEL_REMAPPING}
    families = json.loads(FAMILIES.read_text()) if sys.argv[1:] else {}
    for kind in sys.argv[1:] or sorted(in_mlx & shrunk.decoder_only().keys()):
        settings, families[kind] = survey(kind) or (None, None)
        for found in (families[kind], families[kind] | {"needs_stacked_experts": True}) if settings else ():
            write(families | {kind: found})  # export reads it
            families[kind] = found if (packed_error(kind, settings) or 0) < TOLERANCE else None
            if families[kind]:
                break
        print(f"{kind:24} {families[kind] or 'left out'}", flush=True)
    write(families)


if __name__ == "__main__":
    main()
