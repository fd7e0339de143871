"""Answer mode on TriviaQA and SQuAD 2.0, beside what a user has without it.

    python -m bench.real_questions triviaqa DATA WORK [--entropy-questions 200]
    python -m bench.real_questions squad DATA WORK

A step whose output is in WORK is not run again. Semantic entropy needs `pip install uqlm`.
"""

import argparse
import json
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import lasttoken
from lasttoken import Settings, StateStore, Verifier
from lasttoken.answer.fitting import fit_policy
from lasttoken.answer.guarantee import Guarantee
from lasttoken.answer.policy import Policy
from lasttoken.answer.replay import NEVER, Outcomes, replay
from lasttoken.evaluation.answer_mode import by_logprob
from lasttoken.evaluation.metrics import Bootstrap, Figure
from lasttoken.verifier.fit.answered import AnsweredStates
from lasttoken.verifier.fit.dataset import LabelledStates
from lasttoken.verifier.fit.deciding import guarantee_of
from lasttoken.verifier.fit.episodes import episodes_of
from lasttoken.verifier.fit.questions import Asked

SHORT_ANSWERS = {"chat": False, "stop": ["\n"], "max_new_tokens": 16}
TRIVIAQA = SHORT_ANSWERS | {
    "model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "prompt_template": "Answer each question in a few words.\n\nQ: Which river flows through Cairo?\nA: The Nile\n\n"
    "Q: Who painted The Night Watch?\nA: Rembrandt\n\nQ: In which sport is the Ryder Cup contested?\nA: Golf\n\n"
    "Q: {question}\nA:",
    "n": 5,
    "limit": 3000,
}
SQUAD = SHORT_ANSWERS | {
    "model": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "prompt_template": "Answer each question with a few words from its passage.\n\n"
    "Passage: The bridge was opened in 1932 by the mayor, Edith Cole. It carries six lanes of traffic.\n"
    "Q: Who opened the bridge?\nA: Edith Cole\n\n"
    "Passage: Bees make honey from nectar, and store it in wax combs to feed the colony in winter.\n"
    "Q: Where do bees keep honey?\nA: in wax combs\n\n"
    "Passage: {context}\nQ: {question}\nA:",
    "n": 2,
}
SQUAD_PARAGRAPHS, OTHER_ARTICLES = 250, 4
LEVELS = (0.5, 0.6, 0.7, 0.8, 0.9)
SEED = 0


def triviaqa(data: Path, work: Path, entropy_questions: int, split_seed: int | None) -> None:
    states, verifier = trained(graded(data / "triviaqa.jsonl", work / "triviaqa", TRIVIAQA), work, split_seed)
    test = states.questions.test
    rules = compared(states, verifier, states, test)
    if entropy_questions:
        places = sorted(random.Random(SEED).sample(range(len(test)), len(test))[:entropy_questions])
        beside_entropy([test[at] for at in places], {name: picked(rules[name], places) for name in rules}, work)


def squad(data: Path, work: Path) -> None:
    """Whole paragraphs, drawn by seed. Some articles are set aside, and play no part in training or calibration."""
    rows, draw = list(map(json.loads, (data / "squad2_dev.jsonl").read_text().splitlines())), random.Random(SEED)
    others = draw.sample(sorted({row["title"] for row in rows}), OTHER_ARTICLES)
    paragraphs = set(draw.sample(sorted({row["group"] for row in rows}), SQUAD_PARAGRAPHS))
    rows = sorted((row for row in rows if row["group"] in paragraphs), key=lambda row: row["group"])
    stores = []
    for name, is_other in (("squad", False), ("squad-others", True)):
        file = work / f"{name}.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows if (row["title"] in others) == is_other))
        stores.append(graded(file, work / name, SQUAD))
    states, verifier = trained(stores[0], work)
    unseen = AnsweredStates([stores[1]])
    print(f"Tested on {', '.join(others)}")
    compared(states, verifier, unseen, unseen.asked)


def graded(file: Path, folder: Path, settings: dict[str, Any]) -> StateStore:
    """Graded in a step of its own, so that two models never share the memory."""
    if not (output := folder.with_name(f"{folder.name}-auto")).exists():
        if not (folder.exists() and StateStore(folder).manifest.complete):
            lasttoken.collect(
                input_file=file, output=folder, grading="contains", concurrency=2, resume=True, **settings
            )
        print(lasttoken.relabel(store=folder, output=output, grading="auto").report)
    return StateStore(output)


def trained(store: StateStore, work: Path, seed: int | None = None) -> tuple[LabelledStates, Verifier]:
    """With the default settings."""
    name = store.path.name if seed is None else f"{store.path.name}-{seed}"
    if not (folder := work / "verifiers" / name / "verifier.safetensors").exists():
        print(lasttoken.train_verifier(store=store.path, name=name, seed=seed, data_dir=work).report["verdict"])
    split = json.loads(folder.with_name("report.json").read_text())["settings"]
    states = LabelledStates([store], split["val_split"], split["test_split"], split["seed"], split["calibration_split"])
    print({name: len(questions) for name, questions in states.questions._asdict().items()})
    return states, Verifier.load(folder.parent)


def compared(
    states: LabelledStates, verifier: Verifier, tested: AnsweredStates, questions: Sequence[Asked]
) -> dict[str, Outcomes]:
    """The rivals are fitted on the same validation questions, and calibrated on the same calibration questions."""
    policy = verifier.policy
    assert policy and verifier.guarantee
    test = episodes_of(questions, tested, verifier, policy.greedy)
    held = states.questions.validation, states.questions.calibration
    validation, calibration = (episodes_of(each, states, verifier, policy.greedy) for each in held)
    alone = fit_policy(Policy(n=1, greedy=True), validation, SEED)
    rules = {"answer mode": replay(policy, test), "greedy, with the verifier": replay(alone, test)}
    guarantees = {"answer mode": verifier.guarantee}
    guarantees["greedy, with the verifier"] = guarantee_of(alone, validation, calibration, states)
    validation, calibration, test = by_logprob(validation, calibration, test)
    for name, n in (("greedy, with logprobs", 1), ("logprobs and agreement", policy.n)):
        rival = fit_policy(Policy(n=n, greedy=True), validation, SEED)
        rules[name], guarantees[name] = replay(rival, test), guarantee_of(rival, validation, calibration, states)

    bootstrap = Bootstrap([each.group for each in questions], SEED)
    unanswerable = np.array([each.answers[0].unanswerable for each in questions], float)
    print(f"\n{len(questions)} test questions, {unanswerable.sum():.0f} unanswerable.")
    ranked(rules, bootstrap)
    print("\nHighest level:", {name: each.best for name, each in guarantees.items()})
    for level in [each for each in LEVELS if each <= verifier.guarantee.best] or [verifier.guarantee.best]:
        promised(level, rules, guarantees, bootstrap, unanswerable)
    return rules


def ranked(rules: dict[str, Outcomes], bootstrap: Bootstrap) -> None:
    print("\n| Rule | Right | AUROC | Answer mode's lead in AUROC | Samples | Tokens |")
    aurocs = {name: bootstrap.auroc(each.right, each.confidence) for name, each in rules.items()}
    for name, each in rules.items():
        figures = bootstrap.share(each.right), aurocs[name], aurocs["answer mode"] - aurocs[name]
        print(f"| {name} | {' | '.join(map(shown, figures))} | {each.samples.mean():.2f} | {each.tokens.mean():.1f} |")


def promised(
    level: float, rules: dict[str, Outcomes], guarantees: dict[str, Guarantee], bootstrap: Bootstrap, unanswerable: Any
) -> None:
    given = {
        name: (rules[name].confidence >= (each.threshold(level) if level <= each.best else np.inf)).astype(float)
        for name, each in guarantees.items()
    }
    print(f"\n| At {level} | Answered | Answer mode's lead | Right among them | Of the unanswerable, answered |")
    for name, answered in given.items():
        if not answered.any():
            print(f"| {name} | {'none' if level <= guarantees[name].best else 'not on offer'} |")
            continue
        coverage = bootstrap.share(answered)
        figures = [coverage, bootstrap.share(given["answer mode"]) - coverage]
        figures.append(bootstrap.share(rules[name].right, answered))
        figures += [bootstrap.share(answered, unanswerable)] if unanswerable.any() else []
        print(f"| {name} | {' | '.join(map(shown, figures))} |")


def beside_entropy(questions: list[Asked], rules: dict[str, Outcomes], work: Path) -> None:
    """uqlm rates the greedy answer by how it and the samples fall into meanings."""
    scores = semantic_entropy(questions, work / "entropy.json")
    answers = [[each.greedy[1], *each.answers] for each in questions if each.greedy]
    right = np.array([each[0].label or 0 for each in answers], float)
    cost = np.array([(len(each), sum(one.n_tokens for one in each)) for each in answers], float).T
    for name, key in (("semantic entropy, by counts", "discrete"), ("semantic entropy, by logprobs", "tokenprob")):
        confidence = [NEVER if each[0].hit_cap else score[key] for each, score in zip(answers, scores, strict=True)]
        rules[name] = Outcomes(right, np.array(confidence), *cost)
    print(
        f"\n{len(questions)} of the test questions. Entailment pairs each: {np.mean([s['pairs'] for s in scores]):.1f}"
    )
    ranked(rules, Bootstrap([each.group for each in questions], SEED))


def semantic_entropy(questions: list[Asked], kept: Path) -> list[dict[str, float]]:
    known = json.loads(kept.read_text()) if kept.exists() else {}
    if waiting := [each for each in questions if each.answers[0].question_key not in known]:
        from uqlm import SemanticEntropy

        from lasttoken.model.hardware import fastest_cpu_dtype

        scorer = SemanticEntropy(nli_model_name=Settings().entailment_model, device="cpu", use_best=False)
        scorer.nli.model.to(fastest_cpu_dtype())
    for each in waiting:
        assert each.greedy
        answers, started = [each.greedy[1], *each.answers], time.process_time()
        # Its probabilities are normalised by length, so a mean stands for all of an answer's logprobs.
        texts, logprobs = [one.answer for one in answers], [[{"logprob": one.mean_logprob}] for one in answers]
        scorer.nli.probabilities.clear()
        found = scorer.score([answers[0].question], texts[:1], [texts[1:]], logprobs[:1], [logprobs[1:]], False).data
        known[answers[0].question_key] = {
            **{key: float(found[f"{key}_confidence_scores"][0]) for key in ("discrete", "tokenprob")},
            "pairs": len(scorer.nli.probabilities),
            "seconds": time.process_time() - started,
        }
        kept.write_text(json.dumps(known))
    return [known[each.answers[0].question_key] for each in questions]


def picked(outcomes: Outcomes, places: list[int]) -> Outcomes:
    return Outcomes(*(getattr(outcomes, name)[places] for name in ("right", "confidence", "samples", "tokens")))


def shown(figure: Figure) -> str:
    return f"{figure.value:.3f} ({figure.low:.3f}, {figure.high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=["triviaqa", "squad"])
    parser.add_argument("data", type=Path, help="the folder of triviaqa.jsonl and squad2_dev.jsonl")
    parser.add_argument("work", type=Path)
    parser.add_argument("--entropy-questions", type=int, default=0, help="how many test questions uqlm rates")
    parser.add_argument("--split-seed", type=int, help="for another split of TriviaQA than training's default")
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    if arguments.dataset == "squad":
        squad(arguments.data, arguments.work)
    else:
        triviaqa(arguments.data, arguments.work, arguments.entropy_questions, arguments.split_seed)


if __name__ == "__main__":
    main()
