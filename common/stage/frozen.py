"""Decide which of the teacher's and the original's outputs a run keeps, so that neither computes a document twice."""

from collections.abc import Sequence
from pathlib import Path

from ..data.batches import evaluation_batches
from ..data.own_text import OwnText
from ..data.selection import Documents
from ..model.architecture import text_size
from ..model.batch import Document
from ..storage.kept_outputs import FrozenModel
from ..storage.model_folder import ModelFolder
from ..system.ranks import entered_on_main
from .deciding import sequence_length
from .run import Run

_MODELS_WORTH_OF_DISK = 4  # which is less than one checkpoint takes
_ALWAYS_AFFORDABLE = 1 << 30


def _bytes_to_keep(model: ModelFolder, tokens: int) -> int:
    """Return the size of this many tokens' hidden states, or 0 if that is too much to keep."""
    itemsize = model.config.dtype.itemsize
    size = tokens * model.width * itemsize
    limit = max(_MODELS_WORTH_OF_DISK * text_size(model.skeleton) * itemsize, _ALWAYS_AFFORDABLE)
    return size if size <= limit else 0


def teachers_bytes(run: Run) -> int:
    """Return the size of the teacher's hidden states on the training data, or 0 if the run does not keep them.

    Keeping them saves work where rows come round again, and where the teacher wrote the rows itself.
    """
    flags = run.flags
    if not run.teacher or run.watched or flags.streaming:
        return 0
    is_own_text = not flags.dataset and run.teacher is run.original
    if not (is_own_text or run.steps > run.training.steps_per_epoch):
        return 0
    own = flags.picked(OwnText)
    if not flags.dataset:
        return _bytes_to_keep(run.teacher, own.to_train * own.length)
    tokens = int(run.data.train.lengths.sum())
    return _bytes_to_keep(run.teacher, tokens + own.beside(tokens) * own.length)


def keep_teachers_outputs(run: Run, teacher: FrozenModel) -> None:
    """Run the teacher on all that the steps will ask of it, if that saves work, and then free its weights."""
    parts = [run.data.train, run.data.own, run.data.eval]
    if teachers_bytes(run) and _keep(run, teacher, "teacher", parts, run.sampled_states):
        teacher.unload()


def keep_originals_outputs(run: Run, original: FrozenModel) -> None:
    """Run the original on the evaluation data once, for all the evaluations of a run that trains."""
    if run.steps and _bytes_to_keep(run.original, int(run.data.eval.lengths.sum())):
        _keep(run, original, "original", [run.data.eval])


def _keep(run: Run, model: FrozenModel, role: str, parts: Sequence[Documents], cached: Sequence[Path] = ()) -> bool:
    """Write what the run's folder lacks, from `cached` where it can. Return False for a model of whole logits."""
    if not model.chunks_logits:
        return False

    def batches_of(documents: Sequence[Document]) -> list:
        return evaluation_batches(documents, sequence_length(run.flags), run.flags.per_device_eval_batch_size)

    documents = [part[index] for part in parts for index in range(len(part))]
    [sample] = batches_of(documents[:1])
    folder = run.folder / "kept" / role
    model.use_files([folder], sample)
    if lacking := model.lacking(documents):
        if cached:  # the run copies these, since a resume may not find the cache
            model.use_files(cached, sample)
        with entered_on_main(run.output.drafting()) as draft:
            model.write(batches_of(lacking), draft / "kept" / role)
        model.use_files([folder], sample)
    return True
