"""An export's directory. Loaders start from config.json or model.gguf, so those leave first and arrive last."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from .. import folders
from ..errors import UserError
from ..flags import ModelFlags

RECORD = "export.json"  # marks the folder as an export's
ENTRY_POINTS = ("config.json", "model.gguf")
# Whatever of an earlier model could be loaded along with this one. --overwrite_output_dir leaves other files alone.
STALE = (
    *("nanoqat.json", "run.json", "model*.safetensors*", "hf_quant_config.json", "generation_config.json"),
    *("adapter_model*", "adapter_config.json", "tokenizer.*", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.*", "additional_chat_templates"),
)


def origin(flags: ModelFlags, format_name: str) -> dict[str, str]:
    return {"model_name_or_path": str(Path(flags.model_name_or_path).resolve()), "format": format_name}


def check_destination(flags: ModelFlags, format_name: str) -> None:
    """The same export may be repeated. Replacing anything else takes --overwrite_output_dir."""
    folder = Path(flags.output_dir)
    earlier = folders.read_json(folder / RECORD) if (folder / RECORD).is_file() else None
    folders.check_output_dir(replace(flags, overwrite_output_dir=flags.overwrite_output_dir or bool(earlier)))
    held = "a stage" if (folder / "run.json").exists() else None
    if earlier and earlier != origin(flags, format_name) and any((folder / name).exists() for name in ENTRY_POINTS):
        held = f"the {earlier.get('format')} export of {earlier.get('model_name_or_path')}"
    if held and not flags.overwrite_output_dir:
        raise UserError(f"--output_dir {folder} already holds {held}. Choose another, or pass --overwrite_output_dir.")


@contextmanager
def whole_or_absent(flags: ModelFlags, format_name: str) -> Iterator[Path]:
    """A folder to write into. Only if that succeeds do its files replace those of the output directory."""
    folder = Path(flags.output_dir)
    folders.lock(folder)
    draft = folder / ".export.partial"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        yield draft
        for path in filter(Path.is_file, draft.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        folders.remove(folder, *ENTRY_POINTS, *STALE)
        folders.write_json(folder / RECORD, origin(flags, format_name))
        for path in sorted(draft.iterdir(), key=lambda path: path.name in ENTRY_POINTS):
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        folders.unlock(folder)


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.suffix in (".safetensors", ".gguf"))
