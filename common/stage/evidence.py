"""A run's model beside the original: the evaluation's figures, and a few answers to read."""

import gc
from dataclasses import replace
from itertools import chain, islice, zip_longest

from ..data.batches import evaluation_batches
from ..model.batch import Batch
from ..model.language_model import LanguageModel, Output
from ..system.device import device, upload
from ..system.ranks import is_main, on_main, world_size
from ..training.evaluation import Figures, Loss, evaluate, evaluate_loss
from .models import load_frozen, sample
from .run import Run

_BYTES_OF_KEPT_OUTPUTS = 8 << 30  # on one rank
_OPENING_TOKENS, _ANSWER_TOKENS = 24, 32


class Evidence:
    """The original runs once: its answers, and its last hidden states, stay on the host. So training does not pay."""

    def __init__(self, run: Run, model: LanguageModel, teacher: LanguageModel | None, loss: Loss | None) -> None:
        self.run, self.model, self.loaded = run, model, teacher if run.teacher is run.original else None
        self.loss = loss
        self.kept: list[Output] = []
        self.prompts, self.original_answers = _prompts(run), list[str]()

    def measure(self) -> tuple[Figures, Figures]:
        figures, of_original = self._measure()
        gc.collect()  # FSDP2's reference cycles would keep the original
        if self.loss:
            run, flags = self.run, self.run.flags
            _, batches = evaluation_batches(run.data.eval, flags.row_length, flags.per_device_eval_batch_size)
            last_epoch = (run.steps - 1) / run.training.steps_per_epoch  # a recipe's loss changes with the epoch
            figures["objective"] = evaluate_loss(self.model, self.loss, [replace(b, epoch=last_epoch) for b in batches])
        return figures, of_original

    def _measure(self) -> tuple[Figures, Figures]:
        run, kept, rows = self.run, self.kept, self.run.data.eval
        count, batches = evaluation_batches(rows, run.flags.row_length, run.flags.per_device_eval_batch_size)
        if kept:
            head = kept[0].head.to(device())
            outputs = (Output(upload(each.hidden), head, []) for each in kept)
            return evaluate(self.model, count, zip(batches, outputs, strict=True), list(rows.by_source))
        original = self._original()
        self.original_answers = self.original_answers or self._answers(original)

        def run_original(batch: Batch) -> tuple[Batch, Output]:
            output = original(batch)
            if run.steps and int(rows.lengths.sum()) / world_size() * output.hidden[0].nbytes < _BYTES_OF_KEPT_OUTPUTS:
                kept.append(Output(output.hidden.cpu(), kept[0].head if kept else output.head.to("cpu"), []))
            return batch, output

        try:
            return evaluate(self.model, count, map(run_original, batches), list(rows.by_source))
        finally:
            original.reshard()

    def _original(self) -> LanguageModel:
        return self.loaded or load_frozen(self.run.original, self.run.flags)

    def _answers(self, model: LanguageModel) -> list[str]:
        answers = self.prompts and sample(self.run, model, self.prompts * is_main(), _ANSWER_TOKENS, temperature=0)
        return on_main(lambda: list(map(self.run.input.tokenizer.decode, answers)))

    def record_answers(self) -> None:
        """A run that resumed after its last evaluation has yet to ask the original."""
        if self.prompts:
            decode, theirs = self.run.input.tokenizer.decode, self.original_answers or self._answers(self._original())
            texts = zip(map(decode, self.prompts), theirs, self._answers(self.model), strict=True)
            self.run.metrics["answers"] = [{"prompt": p, "original": o, "final": f} for p, o, f in texts]


def _prompts(run: Run) -> list[list[int]]:
    """From each data set in turn: what precedes a row's first label, or else the opening of its text."""
    rows, wanted = run.data.eval, run.flags.eval_answers
    in_turn = chain.from_iterable(zip_longest(*(each[:wanted] for each in rows.by_source.values())))
    documents = [rows[index] for index in islice((index for index in in_turn if index is not None), wanted)]
    openings = [document.ids[: min(len(document.ids) // 2, _OPENING_TOKENS)] for document in documents]
    return [(d.prompt if len(d.prompt) > 1 else ids).tolist() for d, ids in zip(documents, openings, strict=True)]


def record_figures(run: Run, moment: str, figures: Figures) -> None:
    """Into metrics.json's shape. A lone data set's figures are the pooled ones."""
    by_source: dict[str, Figures] = {}
    for key, value in figures.items():
        source, _, name = key.rpartition("/")
        by_source.setdefault(source, {})[name] = value
    run.metrics[moment], sources = by_source[""], run.data.eval.by_source
    for source in sources if run.flags.eval_dataset or run.flags.dataset else []:
        if found := by_source.get(source if len(sources) > 1 else ""):
            run.metrics.setdefault("by_dataset", {}).setdefault(source, {})[moment] = found
