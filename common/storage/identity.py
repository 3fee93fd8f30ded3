"""What tells one model's weights from another's, wherever they lie and however they are cut into files."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

from ..system.checkpoint_files import MANIFEST
from ..system.files import read_json
from .tensor_files import weight_files

_SAMPLE = 1 << 14  # bytes from the start, the middle and the end of every tensor. Reading all would take minutes


def identity_of_weights(folder: Path) -> str:
    """Of files that are known to be whole."""
    if (folder / MANIFEST).exists():
        parts = [json.dumps(read_json(folder / MANIFEST)["checksums"], sort_keys=True)]
    else:
        folders = (folder, *(folder / name for name in ("quantization", "masks", "adapter_model")))
        parts = [part for each in folders for path in weight_files(each) for part in _sampled_tensors(path)]
    return hashlib.sha256("".join(sorted(parts)).encode()).hexdigest()[:32]


def _sampled_tensors(path: Path) -> Iterator[str]:
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            spans = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
        else:  # a pickle says where its tensors are only by being run
            size = path.stat().st_size
            spans = {str(part): (size * part // 1024, size * (part + 1) // 1024) for part in range(1024)}
        first = file.tell()
        for name, (start, end) in spans.items():
            hashed, length = hashlib.sha256(f"{name} {end - start}".encode()), min(_SAMPLE, end - start)
            for place in (start, (start + end - length) // 2, end - length):
                file.seek(first + place)
                hashed.update(file.read(length))
            yield hashed.hexdigest()
