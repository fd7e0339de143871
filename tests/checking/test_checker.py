import random

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from lasttoken.checking.features import TokenLayout
from lasttoken.checking.fitting import fit_checker
from lasttoken.checking.head import spans_of
from lasttoken.checking.made import made_answers
from lasttoken.checking.reading import Reading
from lasttoken.core.errors import InvalidInput
from lasttoken.data.question import Question
from lasttoken.data.spans import MarkedSpan


def answers(count, seed):
    """Six sentences of five tokens. In a wrong answer, the states of one sentence are shifted."""
    chance = np.random.default_rng(seed)
    text = "Aaaa bbbb cccc dddd eee. " * 6
    for number in range(count):
        states, at = 1000 + chance.normal(size=(31, 8)), chance.integers(6)
        states[5 * at : 5 * at + 5, 0] += 3 * (number % 2)
        reading = Reading(text, Question("Q"), [*range(4, 150, 5), 150], [-1.0] * 31, {3: states})
        yield reading, 1 - number % 2, [MarkedSpan(start=25 * at, end=25 * at + 24)] * (number % 2), str(number // 2)


@pytest.mark.parametrize("marked", [True, False])
def test_it_finds_the_shifted_sentence_in_new_answers(marked):
    readings, labels, spans, groups = zip(*answers(200, 0), strict=True)
    checker, out_of_fold = fit_checker(readings, labels, spans if marked else [None] * 200, groups)
    readings, new_labels, spans, _ = zip(*answers(100, 1), strict=True)
    checked = list(map(checker.read, readings))
    assert roc_auc_score(labels, [each.score for each in out_of_fold]) > 0.9
    assert roc_auc_score(new_labels, [each.score for each in checked]) > 0.9
    if marked:
        found = [[MarkedSpan(**span) for span in each.spans] == own for each, own in zip(checked, spans, strict=True)]
        assert np.mean(found) > 0.8


def test_out_of_fold_scores_know_nothing_of_random_labels():
    chance = np.random.default_rng(0)
    states = chance.normal(size=(200, 1, 300))
    readings = [Reading("A b", Question("Q"), [1, 3], [-1, -1], {3: each.repeat(2, 0)}) for each in states.repeat(2, 0)]
    labels = chance.integers(2, size=200).repeat(2)
    _, out_of_fold = fit_checker(readings, labels, [None] * 400, [str(number // 2) for number in range(400)])
    assert roc_auc_score(labels, [each.score for each in out_of_fold]) < 0.65


def test_too_few_wrong_answers_are_refused():
    with pytest.raises(InvalidInput, match="has 4 and 4 to 4"):
        fit_checker(*zip(*answers(8, 0), strict=True))


@pytest.mark.parametrize(
    ("answer", "ends", "risky", "marked"),
    [
        ("😀 is Zürich now", [1, 1, 4, 6, 7, 11, 15, 15], [4], "Zürich"),
        ("😀 is fine", [1, 1, 4, 9, 9], [1], "😀"),
        ("首都は東京です", [2, 3, 4, 4, 5, 7, 7], [3, 4], "東京"),
        ("Go 👩‍🚀 on", [2, 4, 5, 6, 9, 9], [3], "👩‍🚀"),
    ],
)
def test_a_span_is_whole_characters_in_any_script(answer, ends, risky, marked):
    layout = TokenLayout(Reading(answer, Question("Q"), ends, [0] * len(ends), {}))
    (span,) = spans_of(answer, layout, np.isin(range(len(ends)), risky).astype(float), 0.5)
    assert answer[span["start"] : span["end"]] == marked


def test_in_a_made_answer_only_the_spans_are_unsupported():
    chance = random.Random(0)

    def sentence():
        return f"The ferry to {chance.choice(['Oslo', 'Lima', 'Suva'])} leaves from pier {chance.randrange(10**5)}."

    passages = [" ".join(sentence() for _ in range(size)) for size in (1, 2, 4, 9, 9)]
    questions = [Question("Which pier?", {"context": each}) for each in passages]
    questions.append(Question("Which pier?", history=[{"role": "system", "content": passages[-1]}]))
    made = list(made_answers(questions))
    assert made == list(made_answers(questions))
    assert {(each.index, bool(each.spans)) for each in made} == {(at, bad) for at in range(6) for bad in (False, True)}
    for each in made:
        source, start = each.question.fields.get("context") or each.question.history[0]["content"], 0
        while (start := each.answer.find("The ferry", start + (start > 0))) >= 0:
            end = each.answer.index(".", start) + 1
            assert (each.answer[start:end] in source) != any(start <= span.start < end for span in each.spans)
            start = end - 1
    with pytest.raises(InvalidInput, match="column context"):
        next(made_answers([Question("Which pier?")]))
