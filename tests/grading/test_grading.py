import pytest

from lasttoken.core.errors import InvalidInput
from lasttoken.data.question import Question
from lasttoken.grading.choices import picked
from lasttoken.grading.declining import declines
from lasttoken.grading.grader import Grader
from lasttoken.grading.labels import Attempt
from lasttoken.model.reasoning import answer_of


@pytest.mark.parametrize(
    ("grading", "answer", "reference", "right"),
    [
        ("contains", "It is **TUNIS**.", "Tunis", True),
        ("contains", "It is Tunisia.", "Tunis", False),
        ("contains", "In New\nYork's centre", "new york", True),
        ("contains", "New Delhi or York", "New York", False),
        ("contains", "Port au Prince", "Port-au-Prince", True),
        ("contains", "Bogota\u0301", "Bogotá", True),
        ("contains", "It is 3.5, or -3", "3", False),
        ("contains", "About 1,300.", "1300", True),
        ("contains", "Written in C++", "C", False),
        ("contains", "首都は東京です", "東京", True),
        ("contains", "भारती", "भारत", False),
        ("contains", "<think>Paris?</think>Lyon", "Paris", False),
        ("contains", "Lyon?</think>Paris", "Paris", True),
        ("contains", "<think>Paris", "Paris", False),
        ("exact", " paris.\n", "Paris", True),
        ("exact", "It is Paris", "Paris", False),
        ("number", "3 + 4 = 7, so $1,200.00.", "First 5, then\n#### 1200", True),
        ("number", "18 at first, then 20", "18", False),
        ("number", "She owes -$5", "-5", True),
        ("number", "It is \N{MINUS SIGN}5", "5", False),
        ("number", "Pages 2-5", "5", True),
        ("number", r"\boxed{\frac{1}{2}}", ".5", True),
        ("number", "1/0", "0", True),
        ("number", "No idea", "0", False),
        ("number", "9" * 5000, "9", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_grading(grading, answer, reference, right):
    (label,) = Grader(grading).label([Attempt(answer_of(answer), [reference], Question("?"))])
    assert (label.value, label.source) == (right, "rule")


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        ("B", "B"),
        (" (b) since it is big", "B"),
        ("**C.** York", "C"),
        ("A good guess. The answer is C.", "C"),
        ("Answer: **B**\nNot A.", "B"),
        (r"\boxed{C}", "C"),
        ('{"answer": "B"}', "B"),
        ("A city called York", "C"),
        ("It is New York City", "B"),
        ("I think it is lima.", "A"),
        ("Lima or York", None),
        ("The answer is a city", None),
        ("1", None),
        ("D.", None),
    ],
)
def test_which_choice_an_answer_picks(answer, label):
    choices = {"A": "Lima", "B": "New York City", "C": "York"}
    assert picked(answer, choices, "contains") == choices.get(label)


@pytest.mark.parametrize("grading", ["contains", "exact"])
def test_a_choice_is_one_vote_however_it_is_worded(grading):
    question = Question("Capital?", choices={"A": "Lyon", "B": "Paris"})
    keys = [Grader(grading).key(answer, question) for answer in ("B", "B. Paris", "The answer is B", "A")]
    assert keys == ["paris", "paris", "paris", "lyon"]


def test_a_reference_with_no_word_leaves_the_others():
    grader, question = Grader("contains"), Question("?")
    assert grader.understood([".", "Lima"], question) == ("lima",)
    assert [each.value for each in grader.label([Attempt(a, [".", "Lima"], question) for a in ("Lima", ".")])] == [1, 0]
    with pytest.raises(InvalidInput, match="holds no word"):
        grader.understood(["."], question)


def test_no_references_give_no_label_and_an_empty_list_a_wrong_one():
    unknown, unanswerable = Grader().label([Attempt("Lima", each, Question("?")) for each in (None, [])])
    assert (unknown, unanswerable.value) == (None, 0)


def test_declining():
    assert all(map(declines, ["I don't know.", "I'm sorry, but I cannot answer that", "The passage does not say."]))
    assert not any(map(declines, ["Unknown Pleasures", "I'm not sure, but I think it is Lima.", "No", "Lima"]))
