"""Evaluate a run's model beside the original, and sample a few answers from both for a person to read."""

import gc
from dataclasses import replace

from ..data.batches import evaluation_batches, prompts_to_show
from ..model.language_model import LanguageModel
from ..model.sharding import LoadOptions
from ..system.ranks import is_main, on_main, world_size
from ..training.evaluation import Evaluator, Figures, Loss, evaluate_loss
from .deciding import sequence_length
from .models import sample
from .run import Run

_ANSWER_TOKENS = 32


class Evaluation:
    def __init__(self, run: Run, model: LanguageModel, teacher: LanguageModel | None, objective: Loss | None) -> None:
        self.run, self.model, self.objective = run, model, objective
        self.original = teacher if run.teacher is run.original else None  # or else it is loaded when it is needed
        self.prompts = prompts_to_show(run.data.eval, run.flags.eval_answers)
        self.original_answers: list[str] = []
        tokens_per_rank = int(run.data.eval.lengths.sum()) / world_size()
        self.evaluator = Evaluator(model, self._load_original, tokens_per_rank if run.steps else None)

    def measure(self) -> tuple[Figures, Figures]:
        """Return the model's figures and the original's."""
        run, documents = self.run, self.run.data.eval
        batches = evaluation_batches(documents, sequence_length(run.flags), run.flags.per_device_eval_batch_size)
        figures, of_original = self.evaluator.measure(batches, list(documents.by_source))
        gc.collect()  # FSDP2's reference cycles would keep the original
        if self.objective:
            last_epoch = (run.steps - 1) / run.training.steps_per_epoch  # a loss may change with the epoch
            batches = [replace(batch, epoch=last_epoch) for batch in batches]
            figures["objective"] = evaluate_loss(self.model, self.objective, batches)
        return figures, of_original

    def answers(self) -> list[dict[str, str]]:
        """Return both models' greedy answers."""
        if self.prompts and not self.original_answers:  # the run resumed after its last evaluation
            self._load_original()
        prompts = map(self.run.input.tokenizer.decode, self.prompts)
        texts = zip(prompts, self.original_answers, self._answers_of(self.model), strict=True)
        return [{"prompt": prompt, "original": original, "final": final} for prompt, original, final in texts]

    def _load_original(self) -> LanguageModel:
        original = self.original or self.run.original.load_frozen(self.run.flags.picked(LoadOptions))
        self.original_answers = self.original_answers or self._answers_of(original)
        return original

    def _answers_of(self, model: LanguageModel) -> list[str]:
        if not self.prompts:
            return []
        answers = sample(self.run, model, self.prompts if is_main() else [], _ANSWER_TOKENS, temperature=0)
        return on_main(lambda: list(map(self.run.input.tokenizer.decode, answers)))
