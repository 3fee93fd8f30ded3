"""Make a Hugging Face language model low-bit or sparse, and train back what it lost.

    nanoqat qad --quant_cfg INT4_W
    torchrun --nproc_per_node 8 -m nanoqat qat --quant_cfg INT4_W_INT8_A
    nanoqat my_copy_of_qad.py --quant_cfg INT4_W

    calibrate         quantize or prune without training
    qad               train through the quantizers, towards a teacher
    qat               train through the quantizers, on labels
    sparse_finetune   prune, or take a pruned model, and train with the zeros kept
    export            write the model that an engine serves
    compare           score models beside each other on your data

`nanoqat qad --help` lists a stage's flags.
"""

import os
import runpy
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
STAGES = ("calibrate", "qad", "qat", "sparse_finetune", "export", "compare")


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if name in ("-h", "--help"):
        print(f"{__doc__}The scripts, to read or to copy, are in {HERE}")
        return
    # A file of the user's wins over a stage of the same name: qad.py may be their copy, and qad never is.
    is_copy = name.endswith(".py") and Path(name).is_file()
    if not is_copy and name not in STAGES:
        sys.exit(f"error: {name!r} is neither a stage nor a .py file. Begin with one of: {', '.join(STAGES)}.")
    script = Path(name).resolve() if is_copy else HERE / f"{name}.py"

    sys.path[:0] = [str(HERE), str(script.parent)]  # for `import common`, and for a copy's own modules
    sys.argv = [str(script), *sys.argv[2:]]
    os.environ["NANOQAT_LAUNCHER"] = "1"  # so that the commands which a run suggests are of this kind
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
