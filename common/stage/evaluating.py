"""Evaluate a run's model beside the original, and sample a few answers from both for a person to read."""

from dataclasses import replace
from functools import partial

from ..data.batches import documents_to_show, evaluation_batches
from ..model.batch import Document
from ..model.language_model import LanguageModel
from ..model.sampling import Sampling
from ..model.sharding import LoadOptions
from ..storage.kept_outputs import FrozenModel
from ..training.evaluation import Figures, Loss, evaluate, evaluate_loss
from .answers import Question, decoded, greedy_answers, question_in, room_to_answer
from .deciding import sequence_length
from .frozen import keep_originals_outputs
from .run import Run

_OPENING_TOKENS = 24  # of a plain text, as a prompt
_CONTINUATION_TOKENS = 32


class Evaluation:
    def __init__(self, run: Run, model: LanguageModel, teacher: FrozenModel | None, objective: Loss | None) -> None:
        """Do all of the original's work that can be done once, so that it need not stay in memory."""
        self.run, self.model, self.objective = run, model, objective
        self.has_data = bool(run.flags.dataset or run.flags.eval_dataset)
        self.questions = list(map(_question_or_opening, documents_to_show(run.data.eval, run.flags.eval_answers)))
        self.teacher = teacher
        self.original = FrozenModel(partial(run.original.load_frozen, run.flags.picked(LoadOptions)))
        if teacher and run.teacher is run.original:
            self.original = teacher
        self.original_answers = self._answers_of(self.original.loaded())
        keep_originals_outputs(run, self.original)
        if run.steps:
            self._free_the_original()

    def measure(self) -> tuple[Figures, Figures]:
        """Return the model's figures and the original's."""
        run, documents = self.run, self.run.data.eval
        batches = evaluation_batches(documents, sequence_length(run.flags), run.flags.per_device_eval_batch_size)
        figures, of_original = evaluate(self.model, self.original, batches, list(documents.by_source))
        self._free_the_original()
        if not self.has_data:  # sampled answers are not ones to expect
            figures.pop("exact", None)
            of_original.pop("exact", None)
        if self.objective:
            last_epoch = (run.steps - 1) / run.training.steps_per_epoch  # a loss may change with the epoch
            batches = [replace(batch, epoch=last_epoch) for batch in batches]
            figures["objective"] = evaluate_loss(self.model, self.objective, batches)
        return figures, of_original

    def answers(self) -> list[dict[str, str]]:
        """Return both models' greedy answers, and the expected one if the row has one."""
        decode = partial(decoded, tokenizer=self.run.input.tokenizer)
        shown = []
        texts = zip(self.questions, self.original_answers, self._answers_of(self.model), strict=True)
        for question, original, final in texts:
            expected = {"expected": decode(question.expected)} if question.expected and self.has_data else {}
            shown.append({"prompt": decode(question.prompt), **expected, "original": original, "final": final})
        return shown

    def _free_the_original(self) -> None:
        self.original.reshard()
        if self.original is not self.teacher:
            self.original.unload()

    def _answers_of(self, model: LanguageModel) -> list[str]:
        if not self.questions:
            return []
        source, flags = self.run.input, self.run.flags
        room = max(room_to_answer(self.questions) if self.has_data else 0, _CONTINUATION_TOKENS)
        sampling = Sampling(room, flags.model_max_length, 0, source.stop_tokens, len(source.tokenizer))
        prompts = [question.prompt for question in self.questions]
        answers = greedy_answers(model, prompts, sampling, flags.per_device_eval_batch_size * flags.model_max_length)
        return [decoded(answer, source.tokenizer) for answer in answers]


def _question_or_opening(document: Document) -> Question:
    opening = document.ids[: min(len(document.ids) // 2, _OPENING_TOKENS)]
    return question_in(document) or Question(opening.tolist(), [])
