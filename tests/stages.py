"""Short ways to run a stage on a tiny model, and to look at what it wrote."""

import torch
from running import ROOT, Job, run
from safetensors.torch import load_file

QUICK = ("--torch_compile", "false", "--model_max_length", 64, "--calib_size", 16, "--logging_steps", 1)
# A tiny random model seldom gains on its evaluation rows, and would end on its start whatever was trained.
QUICK += ("--eval_answers", 0, "--load_best_model_at_end", "false")


def arguments(model, data, out, *flags):
    quick = QUICK if "--model_max_length" not in flags else QUICK[:2] + QUICK[4:]
    return ("--model_name_or_path", model, *(("--dataset", data) if data else ()), "--output_dir", out, *quick, *flags)


def stage(script, model, data, out, *flags, **options):
    return run(f"{script}.py", *arguments(model, data, out, *flags), **options)


def start(script, model, data, out, *flags, **options):
    return Job(f"{script}.py", *arguments(model, data, out, *flags), **options)


def copy_of(script, folder, *changes):
    """A stock script in another folder, as mine.py, with each (old, new) pair of texts replaced."""
    source = (ROOT / script).read_text()
    for old, new in changes:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    (folder / "mine.py").write_text(source)
    return folder / "mine.py"


def keywords(model, data, out, **more):
    """What `arguments` gives, for a call from Python."""
    quick = {"torch_compile": False, "model_max_length": 64, "calib_size": 16, "logging_steps": 1}
    quick |= {"eval_answers": 0, "load_best_model_at_end": False}
    return {"model_name_or_path": model, "dataset": [data] if data else [], "output_dir": out} | quick | more


def export(model, out, *flags):
    run("export.py", "--model_name_or_path", model, "--output_dir", out, *flags)
    return out


def tensors(folder, *subfolders):
    """Of a quantized stage, the weights are the unrounded ones."""
    subfolders = subfolders or ("weights" if (folder / "weights").is_dir() else "", "quantization", "masks")
    files = [file for name in subfolders for file in (folder / name).glob("*.safetensors")]
    assert files
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def differing(one, other):
    """The names of the tensors in which two stages differ at all."""
    one, other = tensors(one), tensors(other)
    assert one.keys() == other.keys()
    return [name for name in one if not torch.equal(one[name], other[name])]


def assert_refused(result, *words):
    """One message that says these things, a failure on every rank, and no traceback."""
    assert all(getattr(result, "returncodes", [result.returncode])), result.stdout + result.stderr
    assert result.stderr.count("error: ") == 1, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    message = result.stderr.partition("error: ")[2]
    for word in words:
        assert str(word) in message, message


@torch.no_grad()
def plain_loss(model, rows):
    """The mean over all predicted tokens, by transformers alone, a row at a time."""
    total = sum(model(torch.tensor([row]), labels=torch.tensor([row])).loss.item() * (len(row) - 1) for row in rows)
    return total / sum(len(row) - 1 for row in rows)
