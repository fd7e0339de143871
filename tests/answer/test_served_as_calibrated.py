"""Collect, train and answer on a real model: each served decision is the one that the replay calibrated."""

import json
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import lasttoken
from lasttoken.core.settings import Settings
from lasttoken.engine.local.sequence import Sequence
from lasttoken.pipelines.collect import batches
from lasttoken.service import Service, deciding
from lasttoken.verifier.fit.answered import AnsweredStates
from lasttoken.verifier.fit.episodes import episodes_of

QUESTIONS, N = 40, 4
NAMES, THINGS = "Ana Ben Chen Dara Emil Farah Gus Hana".split(), "apple book coin drum fork hat key lamp".split()  # noqa: SIM905
EXAMPLES = {
    "words": "Q: Tom has the pen. Sue has the cup. Who has the cup?\nA: Sue\nQ: {question}\nA:",
    "choices": "Who has the cup?\nA. Tom\nB. Sue\nAnswer: B. Sue\n\nWho has the pen?\nA. Tom\nB. Sue\nAnswer: A\n\n"
    "{Question}\nAnswer:",
}


def row(number, kind):
    chance = random.Random(number)
    names, things, asked = chance.sample(NAMES, 2), chance.sample(THINGS, 2), chance.randrange(2)
    story = " ".join(f"{name} has the {thing}." for name, thing in zip(names, things, strict=True))
    own = {"id": number, "question": f"{story} Who has the {things[asked]}?", "answers": [names[asked]]}
    return own | ({"choices": names} if kind == "choices" else {})


def draw_as_answer_mode_does(patch):
    """A row's k-th sample is the k-th that answer mode draws after the greedy one, seeded with the row's number."""

    def stream(sequence):
        draw = 1 + sequence.row - sequence._first_row
        return np.random.default_rng((0, (sequence._seed + draw * deciding._DRAW_STRIDE) % 2**64))

    patch.setattr(batches, "_row_seed", lambda _, number: number)
    patch.setattr(Sequence.random, "func", stream)


@pytest.mark.parametrize("kind", EXAMPLES)
def test_each_served_decision_is_the_calibrated_one(kind, tmp_path, monkeypatch):
    (tmp_path / "quiz.jsonl").write_text("".join(json.dumps(row(at, kind)) + "\n" for at in range(QUESTIONS)))
    asking = {"prompt_template": EXAMPLES[kind], "chat": False, "stop": "\n", "max_new_tokens": 5, "n": N}
    with monkeypatch.context() as patch:
        draw_as_answer_mode_does(patch)
        files = {"input_file": tmp_path / "quiz.jsonl", "output": tmp_path / "store"}
        lasttoken.collect(**files, **asking, dtype="float32", trial=False)
    splits = {"val_split": 0.3, "calibration_split": 0.3}
    lasttoken.train_verifier(store=tmp_path / "store", name="quiz", data_dir=tmp_path, num_epochs=1, **splits)
    verifier = lasttoken.Verifier.load(tmp_path / "verifiers/quiz")
    # So few questions may support no level and may never ask for a sample, so both are set.
    middle = verifier.guarantee.cuts[len(verifier.guarantee.cuts) // 2].model_copy(update={"bound": 0.5})
    policy = verifier.policy.model_copy(update={"price": min(0.05, verifier.policy.price)})
    verifier = replace(verifier, policy=policy, guarantee=verifier.guarantee.model_copy(update={"cuts": [middle]}))
    verifier.save(tmp_path / "verifiers/quiz")
    data = AnsweredStates([lasttoken.StateStore(tmp_path / "store")])
    episodes = episodes_of(data.asked, data, verifier, greedy=True)
    inputs = [each.answers[0].question for each in data.asked]
    assert len(inputs) == QUESTIONS

    reasons = set()
    with closing(Service(Settings(dtype="float32", data_dir=tmp_path))) as service:
        for accuracy in (None, 0.5):
            asked = {"mode": "answer", "verifier": "quiz", "accuracy": accuracy, "seed": list(range(QUESTIONS))}
            reply = service.predict({"inputs": inputs, "parameters": asked})
            replayed = [each.decide(verifier.policy, verifier.threshold(accuracy)) for each in episodes]
            leaders = [each.candidates[one.leader].text for each, one in zip(episodes, replayed, strict=True)]
            assert reply["answer"] == [
                None if one.reason else text for one, text in zip(replayed, leaders, strict=True)
            ]
            for column, name in {"reason": "reason", "samples": "samples", "tokens_spent": "tokens"}.items():
                assert reply[column] == [getattr(each, name) for each in replayed]
            assert reply["confidence"] == pytest.approx([each.confidence for each in replayed], abs=1e-3)
            reasons.update(reply["reason"])
    assert reasons >= {None, "unsure"}
    assert max(reply["samples"]) > 1
    if kind == "choices":  # "B" and "B. Ana" are one vote
        pairs = ((first, second) for each in episodes for first in each.candidates for second in each.candidates)
        assert any(first.key == second.key and len(first.text) == 1 < len(second.text) for first, second in pairs)
