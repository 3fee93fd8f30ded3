"""Files whose large tensors are holes: they read as zeros, and take no disk."""

import hashlib
import io
import json
import os

LARGEST_REAL_TENSOR = 1 << 16  # bytes


class SparseWriter(io.BufferedWriter):
    """Leaves a hole for a large piece that begins with zeros."""

    def write(self, piece):
        view = memoryview(piece).cast("B")
        if len(view) <= LARGEST_REAL_TENSOR or any(view[:4096]):
            return super().write(piece)
        self.truncate(self.seek(len(view), io.SEEK_CUR))
        return len(view)


def digest_without_holes(file, algorithm):
    """Hash a file's size and what comes before its first hole. Reading 140 GB of zeros would take minutes."""
    descriptor = file.fileno()
    size = os.fstat(descriptor).st_size
    start = os.pread(descriptor, os.lseek(descriptor, 0, os.SEEK_HOLE), 0) if size else b""
    return hashlib.new(algorithm, start + (b"" if len(start) == size else str(size).encode()))


def sha256_of_little(data=b"", **keywords):
    """Hash only the start of a large tensor's zeros."""
    view = memoryview(data)
    is_zeros = view.nbytes > LARGEST_REAL_TENSOR and not any(view.cast("B")[:4096])
    return hashlib.new("sha256", view.cast("B")[:4096] if is_zeros else data, **keywords)


def write_sparse(path, entries, metadata=None, contents=()):
    """`entries` has each tensor's safetensors dtype, shape and bytes. Those in `contents` get these values."""
    header, end = {"__metadata__": metadata or {"format": "pt"}}, 0
    for name, (dtype, shape, size) in sorted(
        entries.items(), key=lambda entry: -(entry[1][2] & -entry[1][2])
    ):  # aligned
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [end, end := end + size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in contents:
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(contents[name])
        file.truncate(8 + len(text) + end)
