"""Stores of generated answers with a planted signal, whose truth a test can look up."""

import numpy as np

from lasttoken.pipelines.kinds import train_verifier
from lasttoken.store.states import GREEDY
from tests.support.stores import sample, write_store

SETTINGS = {"prompt_template": "Q: {question}\nA:", "stop": ["\n"], "chat": False, "max_new_tokens": 9}


def write_quiz(path, questions, seed=0, signal=2.5, n=4, labelled=True, per_group=1, unanswerable=0, ease=None):
    """The right answer is always "Right". Of the questions, every `unanswerable`-th has none."""
    random, questions = np.random.default_rng(seed), list(questions)
    ease = random.choice(ease or [0.02, 0.4, 0.95], len(questions))
    has_none = np.arange(len(questions)) % (unanswerable or 1) == (0 if unanswerable else 1)
    prompts = random.normal(size=(len(questions), 6)) + signal * ease[:, None] * np.eye(6)[0]
    for folder, count in [(path, n), (path / GREEDY, 1)]:
        right = (random.random((len(questions), count)) < ease[:, None]) & ~has_none[:, None]
        samples = [
            sample(
                questions[at] // per_group,
                "Right" if label else f"wrong {random.integers(50)}",
                int(label) if labelled else None,
                id=f"{questions[at]}/{draw}",
                item=str(questions[at]),
                question=f"question {questions[at]}",
                references=None if not labelled else [] if has_none[at] else ["Right"],
                generated=True,
                mean_logprob=-random.random(),
            )
            for (at, draw), label in np.ndenumerate(right)
        ]
        states = random.normal(size=(right.size, 6)) + signal * right.reshape(-1, 1) * np.eye(6)[1]
        write_store(folder, samples, {4: states}, prompts, SETTINGS | {"n": n})
    return path


def train(store, data_dir, name="quiz"):
    return train_verifier(store=store, name=name, data_dir=data_dir, num_epochs=1, batch_size=256).report
