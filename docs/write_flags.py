"""Write docs/flags.md from the scripts' flags: python docs/write_flags.py"""

import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from common.flags.command_line import help_of, section_of  # noqa: E402
from common.flags.groups import documented_fields  # noqa: E402

SCRIPTS = ["calibrate", "qat", "qad", "sparse_finetune", "export", "compare"]
OPENING = """# Flags

    python qad.py --help
    python qad.py --config my.yaml --max_steps 100

Every script lists its flags with `--help`. `--config` reads them from a YAML or JSON file, without their dashes, and
the command line overrides that file. `docs/write_flags.py` generates this page.
"""


def page() -> str:
    scripts_of_row: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for script in SCRIPTS:
        flags_class = import_module(script).Flags
        for name, field in documented_fields(flags_class).items():
            choices = f" One of {', '.join(field.metadata['choices'])}." if field.metadata["choices"] else ""
            meaning = f"{help_of(field)}.{choices}"
            scripts_of_row[section_of(flags_class, name), name, meaning].append(script)

    sections: dict[str, list[str]] = defaultdict(list)
    for (section, name, meaning), scripts in scripts_of_row.items():
        where = "all" if scripts == SCRIPTS else ", ".join(scripts)
        sections[section].append(f"| `--{name}` | {meaning} | {where} |\n")
    header = "| Flag | Meaning | Scripts |\n|---|---|---|\n"
    titles = {"This script": "Of single scripts"}
    return OPENING + "".join(
        f"\n## {titles.get(name, name)}\n\n{header}{''.join(rows)}" for name, rows in sections.items()
    )


if __name__ == "__main__":
    (ROOT / "docs/flags.md").write_text(page())
