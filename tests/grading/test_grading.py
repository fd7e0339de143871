import pytest

from lasttoken.data.choices import picked
from lasttoken.grading.forms import after_reasoning, normal_form
from lasttoken.grading.grader import is_right, reference_form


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
    given = normal_form(after_reasoning(answer), grading)
    assert is_right(given, [reference_form(reference, grading)], grading) is right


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
