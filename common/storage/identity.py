"""Hashes of every byte of a model's files, which tell it from any other model wherever it lies.

A large file is hashed once. The hash is kept in `nanoqat/sha256` in the cache until the file changes, and a model from
the hub comes with its hashes.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..system.files import cache_folder, read_json, write_text

Identity = dict[str, str]  # from each file's name to its hash
_REMEMBERED_FROM = 16 << 20  # bytes. A smaller file is as quickly hashed again
_OF_NO_EFFECT = ("transformers_version", "_name_or_path", "name_or_path")


def identity_of(files: Mapping[str, Path], cache_dir: str | None) -> Identity:
    """Hash these files. A config counts by its values, so that saving it again changes nothing."""
    configs = {name: digest_of(_values(path)) for name, path in files.items() if name.endswith("config.json")}
    others = {name: path for name, path in files.items() if name not in configs}
    return configs | dict(zip(others, file_digests(list(others.values()), cache_dir), strict=True))


def changes(recorded: Identity, found: Identity) -> str:
    """Name the first few files that were changed, added or removed. Empty if none was, or nothing is recorded."""
    names = sorted(name for name in recorded.keys() | found.keys() if recorded.get(name) != found.get(name))
    return ", ".join(names[:3]) if recorded else ""


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()


def _values(config: Path) -> str:
    return json.dumps({k: v for k, v in read_json(config).items() if k not in _OF_NO_EFFECT}, sort_keys=True)


def file_digests(paths: Sequence[Path], cache_dir: str | None) -> list[str]:
    """Return each file's SHA-256. A large file is read once, and not again until it changes."""
    with ThreadPoolExecutor() as pool:
        return list(pool.map(partial(_file_digest, cache_folder(cache_dir) / "sha256"), paths))


def _file_digest(cache: Path, path: Path) -> str:
    # In the hub's cache, a large file is a link to a blob that is named by its SHA-256.
    if path.is_symlink() and (blob := re.search(r"\./blobs/([0-9a-f]{64})$", os.readlink(path))):
        return blob[1]
    status = path.stat()
    remembered = cache / digest_of([path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    with suppress(OSError):
        return remembered.read_text()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if status.st_size >= _REMEMBERED_FROM:
        with suppress(OSError):  # a cache that cannot be written only costs time
            write_text(remembered, digest)
    return digest
