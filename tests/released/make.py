"""Write <commit>.tar.xz: a small run of each kind, as a release wrote it, and that release's scripts.

    git worktree add ../9a7eb1b 9a7eb1b
    python tests/released/make.py ../9a7eb1b

It is run once for each form in which runs were stored. An archive that exists is never made again.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PLACEHOLDER = "@FOLDER@"  # for the folder that the runs were made in
ROWS = "--dataset text.jsonl --quant_cfg INT4_W_INT8_A --group_size 16"
RUNS = {  # the script, the ranks and the flags
    "calibrated": ("calibrate", 1, "--dataset text.jsonl --quant_cfg NVFP4_W --sparsity 2:4 --ignore o_proj"),
    "labels": ("qat", 2, "--dataset chats.jsonl --quant_cfg FP8_DEFAULT --bf16 false --packing false"),
    "distilled": ("qad", 2, f"{ROWS} --bf16 false"),
    "own-text": ("qat", 1, "--quant_cfg INT8_W --train_size 12 --eval_size 2 --bf16 false"),
    "adapter": ("qad", 1, f"{ROWS} --lora --bf16 false --streaming"),
    "packed": ("qad", 1, f"{ROWS} --lora --compress"),
    "sparse": (
        "sparse_finetune",
        1,
        "--dataset text.jsonl --sparsity 0.5 --prune_steps 4 --teacher_model self --bf16 false",
    ),
}
SHARED = "--model_name_or_path model --model_max_length 48 --calib_size 8 --torch_compile false"
STEPS = "--max_steps 5 --save_steps 3 --logging_steps 1 --learning_rate 0.01"


def main(release: Path, folder: Path) -> None:
    sys.path.insert(0, str(HERE.parent))
    import tiny

    rng, sizes = random.Random(0), {"hidden_size": 16, "intermediate_size": 32, "head_dim": 4, "num_hidden_layers": 1}
    tiny.make_model(folder / "model", **sizes)
    tiny.write_jsonl(folder / "text.jsonl", [{"text": tiny.sentence(rng, rng.randint(5, 30))} for _ in range(40)])
    chats = [{"prompt": tiny.sentence(rng, 4), "completion": tiny.sentence(rng, 8)} for _ in range(40)]
    tiny.write_jsonl(folder / "chats.jsonl", chats)
    (folder / "scripts").mkdir()
    for script in (*release.glob("[a-z]*.py"), *release.glob("examples/*.py")):
        shutil.copy(script, folder / "scripts")

    environment = os.environ | {"PYTHONPATH": str(release), "HF_HOME": str(folder.parent / "cache")}
    commands = {}

    def call(script: Path, ranks: int, words: list[str]) -> None:
        launcher = ["-m", "torch.distributed.run", "--nproc_per_node", str(ranks)] if ranks > 1 else []
        subprocess.run([sys.executable, *launcher, script, *words], cwd=folder, env=environment, check=True)

    for name, (script, ranks, flags) in RUNS.items():
        words = f"{SHARED} {flags} {STEPS * (script != 'calibrate')}".split()
        commands[name] = {"script": f"{script}.py", "ranks": ranks, "flags": words}
        # The copy keeps the directory as a kill before the final save would leave it.
        keep = f"common.on_main(lambda: __import__('shutil').copytree(run.folder, 'unfinished/{name}')); common.save("
        (copy := folder.parent / f"{script}.py").write_text(
            (release / f"{script}.py").read_text().replace("common.save(", keep)
        )
        call(copy, ranks, [*words, "--output_dir", f"finished/{name}"])
        for source in (f"finished/{name}", f"unfinished/{name}/checkpoint-3")[: 1 + (script != "calibrate")]:
            call(release / "export.py", 1, ["--model_name_or_path", source, "--output_dir", f"exports/{source}"])
    (folder / "commands.json").write_text(json.dumps(commands, indent=2))

    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.suffix in (".png", ".md") or path.name == ".lock":
            path.unlink()
        elif path.suffix == ".json":
            path.write_text(path.read_text().replace(str(folder), PLACEHOLDER))
    with tarfile.open(HERE / f"{release.name}.tar.xz", "x:xz") as archive:
        archive.add(
            folder, ".", filter=lambda entry: entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).resolve(), Path(temporary).resolve() / "runs")
