"""An export's directory, which holds a whole export or none."""

from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..storage import migration
from ..storage.descriptions import remove_local_paths
from ..storage.identity import digest_of
from ..storage.output_folder import OF_A_MODEL, OutputFolder
from ..system.errors import UserError
from ..system.files import FORMAT_VERSION, lock, unlock, write_json

RECORD = "export.json"  # says what the folder is an export of
_OF_GGUF = ("model.gguf", "Modelfile")


def _origin(flags: Any, format_name: str) -> dict[str, Any]:
    """Return what an export records of its source. The source's path may be private, so only its hash is kept."""
    path = Path(flags.model_name_or_path)
    return {
        "format_version": FORMAT_VERSION,
        "source": digest_of(path.resolve() if path.exists() else path),
        "format": format_name,
    }


def check_destination(flags: Any, format_name: str) -> None:
    """Refuse an output directory that holds anything but this same export, unless told to overwrite it."""
    folder, now = Path(flags.output_dir), _origin(flags, format_name)
    output = OutputFolder(folder, flags.cache_dir)
    output.check_usable((flags.model_name_or_path, flags.original_model), flags.overwrite_output_dir)
    output.refuse_foreign([*OF_A_MODEL, *_OF_GGUF] if format_name == "gguf" else OF_A_MODEL)
    held = "a stage" if output.own([folder / "run.json"]) else None
    if (folder / RECORD).exists() and any((folder / name).exists() for name in ("config.json", "model.gguf")):
        earlier = migration.read_export_record(folder / RECORD, flags.model_name_or_path, now["source"])
        if (earlier["source"], earlier["format"]) != (now["source"], format_name):
            held = (
                f"the {earlier['format']} export of {'this' if earlier['source'] == now['source'] else 'another'} model"
            )
    if held and not flags.overwrite_output_dir:
        raise UserError(f"--output_dir {folder} already holds {held}. Choose another, or pass --overwrite_output_dir.")


@contextmanager
def whole_or_absent(flags: Any, format_name: str) -> Iterator[Path]:
    """Yield a folder to write into. Only if that succeeds do its files replace those of the output directory."""
    output = OutputFolder(Path(flags.output_dir), flags.cache_dir)
    lock(output.path)
    try:
        with output.drafting() as draft:
            yield draft
            for config in draft.rglob("*config.json"):
                remove_local_paths(config)
            write_json(draft / RECORD, _origin(flags, format_name))
            output.remove("*")
    finally:
        unlock(output.path)


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.suffix in (".safetensors", ".gguf"))


def is_read_by_engines(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in (*OF_A_MODEL, *_OF_GGUF))
