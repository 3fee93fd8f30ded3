"""The calls of compare.py: open some models and their data, score each beside the first, and report."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data.batches import evaluation_batches
from ..data.own_text import OwnText
from ..data.selection import Data
from ..exports import llama_cpp
from ..exports.forecast import expected_bytes
from ..flags import defaults
from ..flags.groups import ComparisonFlags, output_dir_of
from ..flags.settings import Settings, check_shard_size
from ..model.language_model import LanguageModel
from ..model.sampling import Sampling
from ..model.sharding import LoadOptions
from ..reports.comparison import ANSWERS, FILES, TABLE, Answer, Score, table, write_comparison
from ..storage.hub import Access
from ..storage.model_folder import ModelFolder, open_model
from ..storage.output_folder import OutputFolder
from ..system.compiling import set_compiling
from ..system.errors import UserError, why_missing
from ..system.files import holding, unlock
from ..system.ranks import gather, joined, on_main, say, together
from ..training.evaluation import AGREES, KL, LOSS, measure_documents
from .answers import Question, as_text, decoded, greedy_answers, question_in, room_to_answer
from .own_text import sampled_files
from .provenance import read_data

Judge = Callable[[str, str], bool]  # takes a model's answer and the expected one


@dataclass(frozen=True)
class Candidate:
    name: str
    source: ModelFolder  # a GGUF file takes the first model's, for its tokenizer
    data: Data
    questions: dict[int, Question]  # by their rows
    gguf: Path | None = None


@dataclass(frozen=True)
class Comparison:
    flags: Settings
    candidates: list[Candidate]

    @property
    def output(self) -> OutputFolder:
        return OutputFolder(Path(self.flags.output_dir), self.flags.cache_dir)


@joined()
def open_comparison(given: ComparisonFlags) -> Comparison | None:
    """Check the models, the data and the output directory. Return None after --dry_run."""
    flags = Settings(**vars(given) | {"output_dir": output_dir_of(given), "do_train": False})
    flags = flags.having(dataset=[], eval_dataset=given.dataset, eval_split=given.dataset_split, dataset_split=None)
    names = given.models
    if not names or names[0].endswith(".gguf") or len(set(names)) < len(names):
        fix = "Name each once, and begin with one that is not a GGUF file: compare.py A B C --dataset FILE."
        raise UserError(f"The models to compare are {names}. {fix}")
    check_shard_size(flags)
    output = Comparison(flags, []).output
    on_main(lambda: output.check_usable(names, flags.overwrite_output_dir))
    on_main(lambda: output.refuse_foreign(FILES))

    sources = {name: _open(name, flags) for name in names if not name.endswith(".gguf")}
    first = sources[names[0]]
    for name in names:
        if name not in sources:
            on_main(partial(llama_cpp.check_gguf, Path(name), first.tokenizer, first.name))
    for source in sources.values():
        flags = defaults.for_model(flags.having(given=frozenset()), source)  # the shortest context counts
    if not (flags.eval_dataset or flags.dry_run):
        say(f"No --dataset, so {first.name} writes the text.")
        files = sampled_files(first, flags, {"eval": flags.picked(OwnText).to_evaluate})
        flags = flags.having(eval_dataset=[str(files["eval"])])
        if others := [name for name in sources if sources[name].tokenizer.get_vocab() != first.tokenizer.get_vocab()]:
            raise UserError(f"{others[0]} has another tokenizer than {first.name}. Give a --dataset.")

    candidates: list[Candidate] = []
    for name in names:
        if name in sources:
            data = read_data(flags, sources[name])
            questions = _questions(data, sources[name]) if given.dataset else {}
            candidates.append(Candidate(name, sources[name], data, questions))
        else:
            candidates.append(replace(candidates[0], name=name, gguf=Path(name)))
    _check_same_rows(candidates, bool(given.dataset))
    if flags.dry_run:
        say("That was --dry_run: no weights were loaded, and nothing was written to --output_dir.")
        return None
    return Comparison(flags, candidates)


def _open(name: str, flags: Settings) -> ModelFolder:
    if on_main((Path(name) / "model.gguf").exists):
        raise UserError(f"{name} is a GGUF export. Give its file, {Path(name) / 'model.gguf'}.")
    source = together(lambda: open_model(name, flags.picked(Access), "The model"))
    if not (flags.dry_run and source.revision):
        source.check_files_together()
        together(source.plan_as_served)
    return source


def _questions(data: Data, source: ModelFolder) -> dict[int, Question]:
    """Return the rows that have a whole answer."""
    found = {row: question_in(data.eval[row]) for row in range(len(data.eval))}
    return {row: each for row, each in found.items() if each and set(each.expected) & set(source.stop_tokens)}


def _check_same_rows(candidates: list[Candidate], has_dataset: bool) -> None:
    first, documents = candidates[0], candidates[0].data.eval
    say(first.data.summary)
    cut = sum(documents[row].has_answer for row in range(len(documents))) - len(first.questions)
    if cut and has_dataset:
        say(f"{cut:,} rows have no whole answer with a stop token, so they count for the loss alone.")
    for other in candidates[1:]:
        if len(other.data.eval) != len(documents) or other.questions.keys() != first.questions.keys():
            problem = f"{other.name} and {first.name} tokenize the data differently, and not the same rows fit."
            raise UserError(f"{problem} Raise --model_max_length, or leave the longest rows out.")
        if other.data.fingerprint != first.data.fingerprint:
            say(f"{other.name} has other tokens than {first.name}, so only their answers can be compared.")


@joined()
def score_models(comparison: Comparison, is_right: Judge) -> list[Score]:
    """Score the models in turn. Only the first and one other are in memory at a time."""
    flags, first = comparison.flags, comparison.candidates[0]
    set_compiling(flags.torch_compile)
    reference = first.source.load_as_served(flags.picked(LoadOptions))
    scores = []
    for candidate in comparison.candidates:
        say(f"Scoring {candidate.name}.")
        with _loaded(candidate, comparison, reference) as model:
            scores.append(_score(candidate, model, reference, comparison, is_right))
        del model
        gc.collect()  # FSDP2's reference cycles would keep it
    return scores


@contextmanager
def _loaded(candidate: Candidate, comparison: Comparison, reference: LanguageModel) -> Iterator[Any]:
    if candidate is comparison.candidates[0]:
        yield reference
    elif not candidate.gguf:
        yield candidate.source.load_as_served(comparison.flags.picked(LoadOptions))
    else:
        with llama_cpp.running(candidate.gguf, comparison.flags.model_max_length, reference.transform) as model:
            letter = candidate.source.tokenizer.encode("a", add_special_tokens=False)[-1]
            on_main(lambda: model.check_logits(candidate.data.eval[0].ids[:-1].tolist(), letter))
            yield model


@torch.no_grad()
def _score(
    candidate: Candidate, model: Any, reference: LanguageModel, comparison: Comparison, is_right: Judge
) -> Score:
    flags, documents = comparison.flags, candidate.data.eval
    has_same_tokens = candidate.data.fingerprint == comparison.candidates[0].data.fingerprint
    batches = evaluation_batches(documents, flags.model_max_length, flags.per_device_eval_batch_size)
    outputs = map(reference, batches) if has_same_tokens and model is not reference else None
    measured = measure_documents(model, batches, outputs)
    reference.reshard()

    # Packing depends on the tokens alone, so models with the same tokens list their rows in the same order.
    mine = [[len(each.tokens), *each.tokens[:, [LOSS, KL, AGREES]].double().sum(0).tolist()] for each in measured]
    labels, loss, kl, agreement = np.array([row for part in gather(mine) for row in part]).T
    if not has_same_tokens:
        kl = agreement = None
    answers = _answers(candidate, model, flags, is_right) if candidate.questions else []
    size = on_main(lambda: _size(candidate))
    return Score(candidate.name, size, candidate.data.fingerprint, labels, loss, kl, agreement, answers)


def _answers(candidate: Candidate, model: Any, flags: Settings, is_right: Judge) -> list[Answer]:
    source, questions = candidate.source, list(candidate.questions.values())
    room = flags.max_new_tokens or room_to_answer(questions)
    sampling = Sampling(room, flags.model_max_length, 0, source.stop_tokens, len(source.tokenizer))
    prompts = [question.prompt for question in questions]
    if candidate.gguf:
        generated = on_main(lambda: model.greedy_answers(prompts, sampling, source.stop_tokens[0]))
    else:
        generated = greedy_answers(model, prompts, sampling, flags.per_device_eval_batch_size * flags.model_max_length)

    def judged(question: Question, tokens: list[int]) -> Answer:
        text, ends = as_text(tokens, source.tokenizer, source.stop_tokens)
        expected, _ = as_text(question.expected, source.tokenizer, source.stop_tokens)
        return Answer(text, ends, ends and bool(is_right(text, expected)))

    return on_main(lambda: list(map(judged, questions, generated)))


def _size(candidate: Candidate) -> int:
    """Return the bytes of a packed model's files, and of any other model's usual export."""
    source = candidate.source
    if candidate.gguf:
        return candidate.gguf.stat().st_size
    if source.packing:
        return sum(path.stat().st_size for path in source.folder.rglob("*.safetensors"))
    return expected_bytes(source, source.plan, dry_run=False)


@joined()
def report_comparison(comparison: Comparison, scores: list[Score]) -> None:
    """Print the table, and write it with its picture and the answers that differ."""
    output, first = comparison.output, comparison.candidates[0]
    tokenizer, stop_tokens = first.source.tokenizer, first.source.stop_tokens
    questions = [
        {"prompt": decoded(each.prompt, tokenizer), "expected": as_text(each.expected, tokenizer, stop_tokens)[0]}
        for each in first.questions.values()
    ]
    no_picture = why_missing("matplotlib", "The picture")

    def write() -> None:
        with output.drafting() as draft:
            write_comparison(draft, scores, questions, draws=not no_picture)
        unlock(output.path)

    say(f"\n{table(scores)}\n\nKL and agreement compare a model with the first one.")
    say("A difference that is smaller than the number after its ± may be chance (a paired 95% interval).")
    with holding(output.path):
        on_main(write)
    say(no_picture or f"The picture and the differences between all pairs are in {output.path / TABLE}.")
    if questions:
        say(f"The answers that differ are in {output.path / ANSWERS}.")
