import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import compress, product
from pathlib import Path

import numpy as np

from ...answer.arrays import Array
from ...core.errors import InvalidInput
from ...core.files import atomic_write
from ...evaluation.comparison import BASELINE, Comparison, column_values, pairs_of
from ...evaluation.levels import Trial
from ...evaluation.pages import report_files
from ...evaluation.store_report import Fallback, StoreReport
from ...evaluation.transfer import transfer, trial_questions, unseen_rows
from ...evaluation.verdict import right_means
from ...grading.grader import Grader
from ...grading.labels import Attempt
from ...model.reasoning import answer_of
from ...review.certificates import Certificates
from ...store.states import StateStore
from ...upstream.client import upstream
from ...verifier.fit.answered import AnsweredStates
from ...verifier.fit.questions import Asked
from ...verifier.verifier import Verifier
from ...verifier.versions import FOLDER
from ..context import Context, JobResult
from .settings import RECEIPTS, SCORES, EvaluateVerifierSettings

_SHAPE_THE_PROMPT = ("prompt_template", "system_prompt", "chat", "stop")


def run(settings: EvaluateVerifierSettings, context: Context) -> JobResult:
    verifiers, store = settings.load_verifiers(context.data_dir), StateStore(settings.store)
    data, folder, steps = AnsweredStates([store]), settings.folder(context.data_dir), 2 * len(verifiers) + 1
    columns = {name: column_values(data.samples, name) for name in settings.by}
    scores = {}
    for done, (name, verifier) in enumerate(verifiers.items()):
        context.progress(done, steps, "steps")
        scores[name] = _scores(verifier, data)
        context.warn(*_cautions(name, verifier, data))

    counted = unseen_rows(data, list(verifiers.values()))
    comparison, questions = (
        Comparison(data, scores, counted, settings.seed),
        trial_questions(data, counted, settings.seed),
    )
    ratings, samples = comparison.ratings(), list(compress(data.samples, counted))
    stronger = _ask_fallback(settings.fallback, data, questions, folder, context) if settings.fallback else None
    trial = Trial(questions, settings.seed, stronger) if questions else None
    finished, transfers = counted & np.array([not each.hit_cap for each in data.samples]), {}
    for done, (name, verifier) in enumerate(verifiers.items(), len(verifiers)):
        context.progress(done, steps, "steps")
        if finished.any() and (flags := verifier.unfamiliar(store)) is not None:
            ratings[name] = replace(ratings[name], unfamiliar=float(flags[finished].mean()))
        thresholds = _thresholds(name, verifier, context.data_dir)
        transfers[name] = transfer(verifier, ratings[name], thresholds, data, questions, trial)

    standings = Counter(each.standing for each in samples)
    report = StoreReport(
        right_means=right_means(samples, [store]),
        store=context.relative(settings.store),
        samples=len(store),
        seen=len(store) - len(samples),
        right=standings["right"],
        wrong=standings["wrong"],
        unlabelled=standings["unlabelled"],
        cut_off=standings["cut_off"],
        verifiers={name: ratings[name] for name in verifiers},
        baselines={name: each for name, each in ratings.items() if name == BASELINE},
        pairs=pairs_of(ratings),
        transfer=transfers,
        fallback=Fallback(settings.fallback, trial.bootstrap.share(trial.fallback))
        if settings.fallback and trial
        else None,
        by={name: comparison.by(values) for name, values in columns.items()},
        worst=comparison.worst(settings.worst),
        warnings=context.warnings,
    ).concluded()

    with ExitStack() as renames:  # all are written before any is renamed
        for name, content in report_files("evaluation", report, {}).items():
            renames.enter_context(atomic_write(folder / name)).write(content)
        lines = (f"{json.dumps(comparison.row(row))}\n".encode() for row in range(len(store)))
        renames.enter_context(atomic_write(folder / SCORES)).writelines(lines)
    (folder / RECEIPTS).unlink(missing_ok=True)
    context.progress(steps, steps, "steps")
    return JobResult(settings.output_paths(context.data_dir), report.summary())


def _scores(verifier: Verifier, data: AnsweredStates) -> Array:
    (store,), by_token = data.stores, verifier.running or verifier.checker
    layers = {*verifier.layers, *(verifier.running.layers if verifier.running else ())}.intersection(store.layers)
    for layer, tokens in product(layers, {False, bool(by_token and store.manifest.every)}):
        store.verify(store.file(layer, tokens=tokens))
    is_checked = verifier.checker and not verifier.running
    if is_checked:
        from ...verifier.fit.tokens import scores_at  # it needs torch, which nothing else here does

        scores = scores_at(verifier, data, np.arange(len(store)))
    else:
        scores = verifier.score(store)
    if len(bad := [row for row in np.flatnonzero(~np.isfinite(scores)) if not store.samples[row].hit_cap]):
        raise InvalidInput(f"{store.path} has non-finite states in {len(bad)} rows, first in row {bad[0]}")
    return scores


def _thresholds(name: str, verifier: Verifier, data_dir: Path) -> dict[float, float]:
    """Of the levels that a server offers now."""
    certificates = Certificates(data_dir / FOLDER)
    levels = (each["accuracy"] for each in certificates.offers(name, verifier))
    return {level: cut for level in levels if (cut := certificates.threshold(name, verifier, level)) is not None}


def _ask_fallback(name: str, data: AnsweredStates, questions: Sequence[Asked], folder: Path, context: Context) -> Array:
    """Whether it is right on each, by the store's own grading."""
    firsts, own = [each.answers[0] for each in questions], data.stores[0].manifest.settings
    if not (data.recipe and data.mode == "answer" and firsts) or any(each.references is None for each in firsts):
        raise InvalidInput("needs a store of generated answers to new questions, with their references", "fallback")
    if own.get("grading_function"):
        raise InvalidInput("the store was graded by a function, which this job cannot call", "fallback")
    prompts = (data.recipe.render(each.asked) for each in firsts)
    conversations = [[{"role": "user", "content": each}] if isinstance(each, str) else each for each in prompts]
    folder.mkdir(0o700, parents=True, exist_ok=True)
    replies = upstream(name, context.settings, "fallback").ask_all(conversations, folder / RECEIPTS)
    attempts = [
        Attempt(answer_of(reply.text), each.references, each.asked) if reply and not reply.cut_off else None
        for each, reply in zip(firsts, replies, strict=True)
    ]
    grader = Grader(
        data.recipe.grading,
        context.settings,
        judge=own.get("judge"),
        entailment_model=data.recipe.entailment_model,
        receipts=folder / RECEIPTS,
    )
    return np.array([bool(label and label.value) for label in grader.label(attempts)], float)


def _cautions(name: str, verifier: Verifier, data: AnsweredStates) -> Iterator[str]:
    if verifier.dtype != data.origin.dtype:
        yield f"{name} was trained on {verifier.dtype} states, and these are {data.origin.dtype}"
    ours, theirs = data.recipe, verifier.recipe
    if other := [key for key in _SHAPE_THE_PROMPT if ours and theirs and getattr(ours, key) != getattr(theirs, key)]:
        yield f"{name} was trained with another {', '.join(other)} than this store's"
    if verifier.quality and not verifier.seen:
        yield f"{name} does not know its training questions, which flatter it if they are here. Training it again helps"
