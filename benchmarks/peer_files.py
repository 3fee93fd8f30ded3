"""Read the YAML files that ModelOpt and llm-compressor publish, and count how each ends.

    python benchmarks/peer_files.py modelopt path/to/modelopt_recipes --python peers/bin/python
    python benchmarks/peer_files.py llm-compressor folder/of/recipes

With --python, each of ModelOpt's files is also resolved by ModelOpt itself, and both must come to the same rules.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from common.schemes.recipes import read_recipe
from common.schemes.rules import parse_quant_cfg, scheme_from_rules
from common.system.errors import UserError

THEIRS = """
import json, sys
from modelopt.torch.opt.config_loader import load_config
def plain(value):
    value = value.model_dump(exclude_unset=True) if hasattr(value, "model_dump") else value
    return value.get("quantize", value)["quant_cfg"]
print(json.dumps({path: plain(load_config(path)) for path in sys.argv[1:]}))
"""


def meaning(scheme):
    return [(rule.pattern, rule.enable, rule.parent_class, rule.is_cast, usable(rule)) for rule in scheme.rules]


def usable(rule):
    return {kind: spec for kind, spec in (rule.specs or {}).items() if not isinstance(spec, str)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer", choices=["modelopt", "llm-compressor"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python", help="of an environment with ModelOpt")
    asked, counts, read = parser.parse_args(), Counter(), {}
    for path in sorted(asked.folder.resolve().rglob("*.y*ml")):
        if asked.peer == "modelopt" and not ("ptq" in path.parts and "units" not in path.parts):
            continue
        try:
            is_rules = asked.peer == "modelopt"
            read[str(path)] = parse_quant_cfg(str(path), None) if is_rules else read_recipe(str(path), [], None)
        except UserError as error:
            counts["refused"] += 1
            print(f"{path.name}: {str(error).partition(str(path))[2].lstrip(',: '):.200}")
    if asked.python:
        said = subprocess.run([asked.python, "-c", THEIRS, *read], capture_output=True, text=True, check=True).stdout
        for path, rules in json.loads(said.splitlines()[-1]).items():
            if meaning(scheme_from_rules({"quant_cfg": rules}, path)) != meaning(read[path]):
                counts["misread"] += 1
                print(f"{path} is misread.")
    print(f"{len(read) - counts['misread']} read, {counts['refused']} refused, {counts['misread']} misread")
    sys.exit(bool(counts["misread"]))


if __name__ == "__main__":
    main()
