import pytest

from lasttoken.core.errors import InvalidInput
from lasttoken.data.question import Question
from lasttoken.data.template import Template, upgraded_template
from lasttoken.store.sample import Sample


@pytest.mark.parametrize(
    "retyped",
    [
        "WHAT IS THE CAPITAL OF PERÚ?",
        " What  is the capital of Perú ? ",
        "What is the capital of Peru",
        "What is the\u00a0capital of\u200b Peru\u0301\uff1f",
        "Q12: What\u2019s the capital of Perú, please?",
        '"What is the capital\nof Perú?!"',
    ],
)
def test_a_retyped_question_is_a_near_copy(retyped):
    first, second = Question("What is the capital of Perú?"), Question(retyped)
    assert first.likeness == second.likeness and first.key != second.key


def test_other_questions_are_not():
    texts = ["Is 3+4 odd?", "Is 3-4 odd?", "Is 34 odd?", "Is 3.4 odd?", "Who made C++?", "Who made C#?", "?", "!"]
    questions = [*map(Question, texts), *(Question("Who?", {"context": name}) for name in ("Ann", "Bob"))]
    questions += [Question("Who?").under(name) for name in ("Ann did.", "Bob did.")]
    assert len({each.likeness for each in questions}) == len({each.key for each in questions}) == len(questions)


def test_a_question_is_the_same_from_a_request_and_from_a_store():
    given = {"Question": "Who?", "system": "S", "choices": ["Ann", "Bob"], "Doc": {"lines": ["a", 2.0]}}
    question = Question.of(given)
    assert Template("{doc.lines}|{QUESTION}").fill(question) == "a\n2|Who?\nA. Ann\nB. Bob"
    stored = Sample(**Sample.asking(question), id="0", group="0", text="", label=0, hit_cap=0, n_tokens=1)
    assert Sample.model_validate_json(stored.line()).asked == Question.of(question.as_input()) == question
    assert Question("1. Who?\nA. Ann\nB) Bob\n").with_listed_choices() == Question("1. Who?", {}, question.choices)


@pytest.mark.parametrize(
    ("template", "given", "message"),
    [
        ("{context} {question}", "Who?", "needs the field context"),
        (None, {"question": "Who?", "context": "C"}, "no place for the field context"),
        (None, {"question": " "}, "question is empty"),
    ],
)
def test_nothing_is_left_out_of_a_prompt(template, given, message):
    with pytest.raises(InvalidInput, match=message):
        Template(template).fill(Question.of(given))


def test_a_stored_template_gives_the_prompts_that_it_gave():
    stored = r'{Context} \boxed{answer} {{name}} {"q": {question}} {{question}}'
    filled = Template(upgraded_template(stored, ["Context"])).fill(Question("Q", {"context": "C"}))
    assert filled == r'C \boxed{answer} {{name}} {"q": Q} {Q}'
