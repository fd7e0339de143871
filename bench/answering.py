"""Answer mode on the test questions of facts, through a server: python -m bench.answering facts.jsonl WORK

The store and the verifier stay in WORK, and are made only where they are missing.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import binomtest

from lasttoken import Client, StateStore, Verifier, collect, train_verifier
from lasttoken.answer.calibration import calibrate
from lasttoken.answer.fitting import fit_policy
from lasttoken.answer.policy import Policy
from lasttoken.answer.replay import Outcomes, episodes_of, replay
from lasttoken.client import Result
from lasttoken.core.files import MANIFEST
from lasttoken.evaluation.answer_mode import OWN, RIVAL, by_logprob, share_of
from lasttoken.evaluation.metrics import Array, Bootstrap, with_interval
from lasttoken.grading.grader import is_right, reference_form
from lasttoken.store.states import Manifest
from lasttoken.verifier.fit.dataset import LabelledStates

from .servers import lasttoken_server
from .verifier import DATASETS, FEW_SHOT, LAYERS, cell

NAME, ACCURACY, CALIBRATIONS, CHAT_ROWS, SUPPLIED_ROWS = "facts", 0.8, 200, 100, 100


class Quiz:
    """The test questions, each asked once for every seed. Intervals resample whole questions."""

    def __init__(self, rows: Sequence[dict[str, Any]], verifier: Verifier, seeds: int) -> None:
        assert verifier.recipe
        self.recipe, self.rows = verifier.recipe, list(rows) * seeds
        self.questions = [row["question"] for row in self.rows]
        self._bootstrap = Bootstrap(np.tile(np.arange(len(rows)), seeds), 0)

    def right(self, answers: Sequence[str | None]) -> Array:
        references = ([reference_form(each, "contains") for each in row["answers"]] for row in self.rows)
        graded = zip(answers, references, strict=True)
        return np.array([is_right(self.recipe.form(text or ""), each, "contains") for text, each in graded], float)

    def share(self, values: Array, among: Array | float = 1.0, style: str = ".3f") -> str:
        return cell(with_interval("share", self._bootstrap.measure(share_of(values, among))), "share", style)


def finished(result: Result, rows: Sequence[int]) -> list[str | None]:
    assert result.generated
    return [None if result.hit_cap[row] else result.generated[row] for row in rows]


def through_a_server(client: Client, quiz: Quiz, seeds: int) -> None:
    prompts = [FEW_SHOT.replace("{question}", each) for each in quiz.questions]
    recipe, count = quiz.recipe.parameters("generate") | {"verifier": NAME}, len(prompts)
    greedy = client.generate(prompts[: count // seeds], **recipe | {"n": 1, "temperature": 0, "logprobs": True})
    eight = client.generate(prompts, **recipe, seed=1)
    assert greedy.logprobs and eight.best and not (greedy.warning or eight.warning)
    by_greedy = quiz.right(finished(greedy, range(count // seeds)) * seeds)
    by_eight = quiz.right(finished(eight, [8 * at + best for at, best in enumerate(eight.best)]))

    print("| Rule | Right | Lead on greedy | Lead on best of 8 | Samples | Tokens |\n" + "| --- " * 6 + "|")
    print(f"| greedy | {quiz.share(by_greedy)} | | | 1 | {greedy.n_tokens.mean():.1f} |")
    print(f"| best of 8 by score | {quiz.share(by_eight)} | | | 8 | {8 * eight.n_tokens.mean():.1f} |")
    result = client.answer(quiz.questions, NAME, seed=2)
    right = quiz.right(result.answer or [])
    leads = " | ".join(quiz.share(right - other, style="+.3f") for other in (by_greedy, by_eight))
    cost = f"{quiz.share(np.array(result.samples), style='.2f')} | {np.mean(result.tokens_spent or []):.1f}"
    print(f"| answer mode | {quiz.share(right)} | {leads} | {cost} |")

    answers = client.answer(quiz.questions, NAME, ACCURACY, seed=2).answer or []
    given = np.array([each is not None for each in answers], float)
    print(f"\nAt {ACCURACY}: answered {quiz.share(given)}, right {quiz.share(quiz.right(answers), given)}")
    surest = np.argsort([-sum(each) for each in greedy.logprobs])
    reached = np.flatnonzero(by_greedy[surest].cumsum() >= ACCURACY * np.arange(1, len(surest) + 1))
    print(f"The greedy answer, kept by logprob and cut in hindsight: {(reached.max(initial=-1) + 1) / len(surest):.3f}")

    assert greedy.generated and greedy.score
    ended = np.flatnonzero(~greedy.hit_cap)[:SUPPLIED_ROWS]
    texts = [greedy.generated[row].strip() for row in ended]
    supplied = client.embed([prompts[row] for row in ended], answers=texts, chat=False, verifier=NAME)
    gaps = np.abs(np.array(supplied.score) - [greedy.score[row] for row in ended])
    print(f"Supplied answers within 0.001 of their score when generated: {counted(gaps < 1e-3)}")

    chat = client.generate(quiz.questions[:CHAT_ROWS], verifier=NAME, max_new_tokens=48)
    flags = np.array(chat.unfamiliar)
    print(f"Unfamiliar: in chat {counted(flags)}, of those that ended {counted(flags[~chat.hit_cap])}")
    print(f"Unfamiliar under the recipe: {quiz.share(np.reshape(eight.unfamiliar or [], (-1, 8)).mean(1))}")


def counted(flags: Array) -> str:
    low, high = binomtest(int(flags.sum()), len(flags)).proportion_ci()
    return f"{flags.sum()} of {len(flags)} ({low:.3f}, {high:.3f})"


def replayed(data: LabelledStates, verifier: Verifier, seed: int) -> None:
    policy, questions = verifier.policy, data.questions
    assert policy
    splits = [
        episodes_of(each, data, verifier, policy.greedy)
        for each in (questions.validation, questions.calibration + questions.test)
    ]
    unverified = by_logprob(*splits)
    rival = fit_policy(Policy(n=policy.n, greedy=policy.greedy), unverified[0], seed)
    for name, own, episodes in ((OWN, policy, splits), (RIVAL, rival, unverified)):
        validation, held_out = (replay(own, each) for each in episodes)
        print(f"\n{name}, replayed on the calibration and test questions")
        simulate(validation, held_out, len(questions.calibration))
        deal_again(validation, held_out, len(questions.calibration))


def answered(validation: Outcomes, held_out: Outcomes, calibration: Array) -> Array:
    """Which held-out questions are answered, after calibrating on some of them. None are if the level is refused."""
    drawn = Outcomes(*(values[calibration] for values in vars(held_out).values()))
    guarantee = calibrate(validation.confidence, drawn, 1)
    return held_out.confidence >= (guarantee.cut(ACCURACY).threshold if guarantee.best >= ACCURACY else np.inf)


def simulate(validation: Outcomes, held_out: Outcomes, size: int) -> None:
    """The held-out questions stand for the whole population, so each threshold's true accuracy is known."""
    draws = np.random.default_rng(0).integers(len(held_out.right), size=(CALIBRATIONS, size))
    runs = [held_out.right[answered(validation, held_out, draw)] for draw in draws]
    failed = np.array([right.size > 0 and right.mean() < ACCURACY for right in runs])
    print(f"Simulated: {sum(right.size > 0 for right in runs)} offer {ACCURACY}; the bound fails in {counted(failed)}")


def deal_again(validation: Outcomes, held_out: Outcomes, size: int) -> None:
    """How much of the one test figure is the luck of which questions calibrate and which test."""
    random, total = np.random.default_rng(0), len(held_out.right)
    deals = (np.split(random.permutation(total), [size]) for _ in range(CALIBRATIONS))
    runs = [held_out.right[test][answered(validation, held_out, calibration)[test]] for calibration, test in deals]
    shares = {
        "answered": np.array([right.size / (total - size) for right in runs]),
        "right": np.array([right.mean() for right in runs if right.size]),
    }
    for name, values in shares.items():
        low, high = np.quantile(values, [0.025, 0.975])
        print(f"Dealt again, {name}: {values.mean():.3f} ({low:.3f}, {high:.3f})")
    print(f"Dealt again, under {ACCURACY} right: {counted(shares['right'] < ACCURACY)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSONL with question and answers")
    parser.add_argument("work", type=Path)
    parser.add_argument("--seeds", type=int, default=2, help="how often each question is asked; 0 only replays")
    options = parser.parse_args()

    store, folder = options.work / "stores" / NAME, options.work / "verifiers" / NAME
    if not ((store / MANIFEST).exists() and Manifest.read(store).complete):
        collect(input_file=options.data, output=store, layers=LAYERS, resume=True, **DATASETS[NAME])
    if not (folder / "report.json").exists():
        train_verifier(store=store, name=NAME, data_dir=options.work, resume=True)
    verifier, report = Verifier.load(folder), json.loads((folder / "report.json").read_bytes())
    splits = (report["settings"][name] for name in ("val_split", "test_split", "seed", "calibration_split"))
    data = LabelledStates([StateStore(store)], *splits)
    rows = {row["question"]: row for row in map(json.loads, options.data.read_bytes().splitlines())}
    if options.seeds:
        quiz = Quiz([rows[each.answers[0].question] for each in data.questions.test], verifier, options.seeds)
        flags = "--data-dir", str(options.work), "--dtype", verifier.dtype
        with lasttoken_server(*flags) as server, Client(server.url, progress=False) as client:
            through_a_server(client, quiz, options.seeds)
    rival = next((each[RIVAL] for each in report["answering"]["levels"] if each["accuracy"] == ACCURACY), None)
    print(
        f"The same policy on logprobs, replayed: answered {cell(rival, 'coverage') or 'none'}, {cell(rival, 'right')}"
    )
    replayed(data, verifier, report["settings"]["seed"])


if __name__ == "__main__":
    main()
