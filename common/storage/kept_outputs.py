"""Keep a frozen model's last hidden states on disk, so that it computes each document once and can then be freed.

The files are safetensors with one tensor [tokens, width] for each document, named by a hash of its tokens.
"""

import gc
import hashlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.batch import Batch, Document
from ..model.language_model import Head, LanguageModel, Output
from ..system.device import device, upload
from ..system.ranks import gather, progress_bar, rank, stop_if_requested, sum_over_ranks, together
from .tensor_files import TensorFiles, write_file

_BYTES_PER_FILE = 256 << 20


def _name_of(ids: Any) -> str:
    return hashlib.sha256(np.asarray(ids, np.int64).tobytes()).hexdigest()[:32]


def write_hidden_states(file: Path, states: Iterable[tuple[Any, Tensor]]) -> None:
    """Write pairs of a document's token ids and its hidden states."""
    write_file(file, {_name_of(ids): hidden.to("cpu", copy=True) for ids, hidden in states})


class FrozenModel:
    """Is used as the LanguageModel that `load` gives, which it loads only for what the files lack.

    The ranks share that model, so all must make the same calls.
    """

    def __init__(self, load: Callable[[], LanguageModel]) -> None:
        self._load = load
        self._model: LanguageModel | None = None
        self._files: dict[str, TensorFiles] = {}  # by the documents' names
        self._head: Head | None = None  # in host memory
        self._head_on_device: Head | None = None

    @property
    def is_loaded(self) -> bool:
        return self._model is not None

    def loaded(self) -> LanguageModel:
        self._model = self._model or self._load()
        return self._model

    def unload(self) -> None:
        self._model = None
        gc.collect()  # FSDP2's reference cycles would keep it

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loaded(), name)

    def __call__(self, batch: Batch, watch: Sequence[str] = ()) -> Output:
        names = [_name_of(document.ids) for document in batch.documents]
        if watch or not self._head or sum_over_ranks(any(name not in self._files for name in names))[0]:
            return self.loaded()(batch, watch)
        head = self._head_on_device = self._head_on_device or self._head.to(device())
        assert head.weight is not None
        if not names:  # this rank only keeps in step with the others
            return Output(head.weight.new_zeros(len(batch.targets), head.weight.shape[-1]), head, [])
        return Output(upload(torch.cat([self._files[name].read(name) for name in names])), head, [])

    def reshard(self) -> None:
        self._head_on_device = None
        if self._model:
            self._model.reshard()

    def use_files(self, folders: Iterable[Path], sample: Batch) -> None:
        """Answer from the files in these folders, if on `sample` they hold what the model computes."""
        expected = self.loaded()(sample)
        self._head = expected.head.to("cpu")
        before = self._files.copy()
        for files in together(lambda: [TensorFiles(folder) for folder in folders]):
            self._files |= dict.fromkeys(files.names, files)
        # States that were kept while sampling came through padding and a cache, which a recurrent layer may not allow.
        difference = (self(sample).hidden - expected.hidden).float()
        is_wrong = len(sample.tokens) > 0 and bool(difference.norm() > 0.1 * expected.hidden.float().norm())
        if any(gather(is_wrong)):
            self._files = before
        self.reshard()

    def lacking(self, documents: Sequence[Document]) -> list[Document]:
        """Return, once each, the documents that any rank has no file for."""
        by_name = {_name_of(document.ids): document for document in documents}
        lacked = set().union(*gather(by_name.keys() - self._files.keys()))
        return [document for name, document in by_name.items() if name in lacked]

    def write(self, batches: Sequence[Batch], folder: Path) -> None:
        """Compute this rank's batches, and write their documents' hidden states."""
        waiting: list[tuple[Any, Tensor]] = []

        def flush(number: int, is_last: bool) -> None:
            if waiting and (is_last or sum(hidden.nbytes for _, hidden in waiting) > _BYTES_PER_FILE):
                write_hidden_states(folder / f"{rank()}-{number}.safetensors", waiting)
                waiting.clear()

        with progress_bar("keeping hidden states", len(batches), delay=5) as progress:
            for number, batch in enumerate(batches, 1):
                stop_if_requested()
                all_ids = [document.ids for document in batch.documents]
                hidden = self(batch).hidden[batch.tokens].cpu()
                waiting += zip(all_ids, hidden.split(list(map(len, all_ids))), strict=True)
                together(partial(flush, number, number == len(batches)))
                progress.update()
        self.reshard()
