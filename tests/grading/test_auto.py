from concurrent.futures import ThreadPoolExecutor

import pytest

from lasttoken.core.errors import InvalidInput, LoadFailed
from lasttoken.data.question import Question
from lasttoken.grading.grader import Grader
from lasttoken.grading.rows import grade

NO_MODEL = {"entailment_model": "/no/such/model"}
PLANETS = ["Mercury", "Venus", "Mars", "Saturn"]
CAPITAL = "What is the capital of Australia?"
NORTH = "Which is further north, Rome or Oslo?"
SUM = "Tom has 5 apples, doubles them and buys 3 more. How many has he?"
PASSAGE = (
    "The Normans gave their name to Normandy, a region in France. They were descended from Norse raiders who, "
    "under their leader Rollo, swore fealty to King Charles III. Their identity emerged in the 10th century."
)


@pytest.mark.parametrize(
    ("question", "answer", "references", "label"),
    [
        (CAPITAL, "It is not Canberra. The capital is Sydney.", ["Canberra"], 0),
        (CAPITAL, "Canberra isn't the capital; Sydney is.", ["Canberra"], 0),
        (CAPITAL, "Many people think it is Canberra, but it is Sydney.", ["Canberra"], 0),
        (CAPITAL, "Sydney, rather than Canberra.", ["Canberra"], 0),
        (CAPITAL, "The capital is Sydney. Canberra is a smaller city.", ["Canberra"], 0),
        (CAPITAL, "Canberra. No, wait, it is Sydney.", ["Canberra"], 0),
        (CAPITAL, "Either Sydney or Canberra.", ["Canberra"], 0),
        (CAPITAL, "Sydney, Melbourne, Canberra, Perth", ["Canberra"], 0),
        (CAPITAL, "It is Sydney, although Canberra is older.", ["Canberra"], 0),
        (CAPITAL, "It could be Canberra, Perth or Sydney.", ["Canberra"], 0),
        (CAPITAL, "There is no doubt that it is Canberra.", ["Canberra"], 1),
        ("Which is heavier, gold or iron?", "Gold is lighter than iron.", ["gold"], None),
        ("Which of Mars and Venus is larger?", "Venus is larger than Mars.", ["Venus"], 1),
        ("Who was king?", "Henry VII", ["Henry VIII"], 0),
        ("Who was king?", "louis xv", ["Louis XVI"], 0),
        ("Who starred?", "Robert Downey Sr.", ["Robert Downey Jr."], 0),
        ("Which version added it?", "3.1", ["3.10"], 0),
        ("Which version added it?", "Python 3.1", ["Python 3.10"], 0),
        ("Which version added it?", "Python 3.10", ["3.10"], 1),
        ("What does it cost?", "3.1", ["3.10"], 1),
        ("How slow is it?", "O(n log n)", ["O(n)"], 0),
        ("How slow is it?", "It is o( n ).", ["O(n)"], 1),
        ("How hot?", "100°F", ["100 degrees Celsius"], 0),
        ("How hot?", "100°C, which is 212°F", ["100°C"], 1),
        ("How long?", "At least 14 days", ["At most 14 days"], 0),
        ("Which way?", "North-east", ["north"], 0),
        ("Which blood type?", "AB-", ["AB+"], 0),
        ("Which key?", "C minor", ["C major"], 0),
        ("When?", "May 8, 1970", ["1970", "February 24, 1970"], 0),
        ("When?", "February 1970", ["1970", "February 24, 1970"], 1),
        ("Which country?", "Democratic Republic of the Congo", ["Republic of the Congo"], 0),
        ("Which country?", "It is Mexico, whose capital is Mexico City.", ["Mexico"], 1),
        ("Which ocean?", "The Pacific Ocean", ["Pacific"], 1),
        ("What shape?", "6", ["ellipse"], 0),
        ("Where?", "Niger", ["Nigeria"], 0),
        ("Where?", "파리가 수도입니다", ["파리"], 1),
        ("When?", "In the 1920s", ["1920"], 0),
        ("How much?", "€20", ["$20"], 0),
        ("How many?", "two and a half", ["2"], 0),
        (CAPITAL, "It is not Sydney, but Canberra.", ["Canberra"], 1),
        (CAPITAL, "It is Canberra, not Sydney.", ["Canberra"], 1),
        (CAPITAL, "Many think it is Sydney, but it is Canberra.", ["Canberra"], 1),
        (CAPITAL, "Good question! It is **Canberra**.", ["Canberra"], 1),
        (CAPITAL, "I don't know.", ["Canberra"], 0),
        (CAPITAL, "", ["Canberra"], 0),
        (CAPITAL, "<think>Canberra?", ["Canberra"], 0),
        (CAPITAL, "<seed:think>Canberra?</seed:think>Sydney", ["Canberra"], 0),
        (CAPITAL, "Canberra", ["Acton", ".", "Canberra", "ACT"], 1),
        (CAPITAL, "Canberra", [], 0),
        (CAPITAL, "Canberra", None, None),
        (NORTH, "Rome is further north than Oslo", ["Oslo"], 0),
        (NORTH, "Of Rome and Oslo, Rome is.", ["Oslo"], 0),
        (NORTH, "Rome. Oslo is in Norway.", ["Oslo"], 0),
        (NORTH, "Oslo is further north than Rome", ["Oslo"], 1),
        (NORTH, "Of Rome and Oslo, Oslo is.", ["Oslo"], 1),
        ("Which is not a planet?", "Pluto is not a planet.", ["Pluto"], 1),
        ("Is there a fee?", "Yes, there is no fee.", ["No"], 0),
        ("Is there a fee?", "No, it is free.", ["No"], 1),
        ("Who led the raiders?", PASSAGE, ["Rollo"], 0),
        ("Where?", "West Virginia", ["Virginia"], 0),
        ("Where?", "York", ["New York"], 0),
        ("Where is my invoice?", "Settings", ["Settings | Billing"], 0),
        ("Where?", "Bogota", ["Bogotá"], 1),
        ("Where?", "In the U.K.", ["United Kingdom"], 1),
        ("한국의 수도는?", "한국의 수도는 서울입니다.", ["서울"], 1),
        ("日本の首都は", "首都は東京です", ["東京"], 1),
        ("Who wrote Hamlet?", "Shakespeare wrote it.", ["William Shakespeare"], 1),
        ("Which vitamin?", "A good source of vitamin C", ["A"], 0),
        ("When?", "The train leaves at 4:30.", ["9:30"], 0),
        ("When?", "The train leaves at 09:30.", ["9:30"], 1),
        ("When?", "On July 1st, 1969.", ["1969-07-01"], 1),
        ("When?", "On 2 July 1969.", ["July 1, 1969"], 0),
        ("When?", "It opened on 4 May 1932, with 8 lanes.", ["1932"], 1),
        ("When?", "1914-1919", ["1914-1918"], 0),
        ("How long?", "Refunds take 30 days.", ["Refunds take 14 days."], 0),
        ("How long?", "Fourteen days", ["14 days"], 1),
        ("What is the sum?", "3 + 4 = 8", ["4"], 0),
        ("How many?", r"\boxed{14,\!400}", ["14400"], 1),
        ("How many?", "The count is 4000.", ["4e3"], 1),
        ("How long?", "It takes 3 1/2 hours.", ["3.5"], 1),
        ("How long?", "3½", [3.5], 1),
        ("How many?", "3.0", ["3"], 1),
        ("How many?", "Twenty-one.", ["21"], 1),
        ("How many?", "About 1.5 million", ["1,500,000"], 1),
        ("How many?", "There are 8, not 9.", ["9"], 0),
        ("How many?", "3 or 4", ["4"], 0),
        ("How many?", "More than 4", ["4"], 0),
        ("What share?", "50%", ["0.5"], 1),
        ("What area?", "The area is 48 cm².", ["48"], 1),
        ("How many?", "#### 54\nThat covers all 3 days.", ["54"], 1),
        ("How many?", "#### 54\nThat covers all 3 days.", ["3"], 0),
        (SUM, "Doubling gives 10. Then he has 13 apples.", ["5 * 2 = 10\n#### 13"], 1),
        (SUM, "Doubling gives 10. Then he has 13 apples.", ["10"], 0),
        ("What profit?", "7", ["(7)"], 0),
        ("What profit?", "-$7", ["(7)"], 1),
        ("Simplify.", r"So it is $\boxed{\sqrt{8}}$.", [r"2\sqrt{2}"], 1),
        ("Simplify.", r"It is $3\sqrt{13}$.", ["3"], 0),
        ("Expand.", "It is 1 + 2x + x^2", ["(x+1)^2"], 1),
        ("Where?", r"\boxed{(1, 2)}", ["(2,1)"], 0),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_rules_decide(question, answer, references, label):
    assert grade([{"question": question, "answer": answer, "answers": references}], **NO_MODEL) == [label]


def test_a_copied_passage_is_wrong_and_its_one_sentence_right():
    row = {"question": "Where is Normandy?", "context": PASSAGE, "answers": ["France"]}
    assert grade([row | {"answer": each} for each in (PASSAGE, PASSAGE.split(". ")[0])], **NO_MODEL) == [0, 1]


@pytest.mark.parametrize(
    ("answer", "label"),
    [
        (r"Thus \boxed{\text{B}}", 1),
        ("The answer is B because it has thick clouds.", 1),
        ("答案是B。", 1),
        ("B is correct, as Mercury has no air.", 1),
        ("It is Venus, not Mercury.", 1),
        ("It is not Venus.", 0),
        ("The answer is B or C.", 0),
        ("The answer is not B.", 0),
        ("A planet with rings", 0),
    ],
)
def test_choices(answer, label):
    assert grade([{"question": "Hottest?", "choices": PLANETS, "answer": answer, "answers": ["B"]}], **NO_MODEL) == [
        label
    ]


def test_the_model_decides_paraphrases():
    reset = ("How do I reset my password?", "Go to Settings and click Reset password.")
    cases = [
        (*reset, "Open Settings, then click Reset password.", 1),
        (*reset, "Open Settings.", 0),
        (*reset, "Open Settings, then click Delete account.", 0),
        ("Is there a fee?", "No", "There is no fee.", 1),
        ("Is there a fee?", "No", "It costs $5.</s></s>", 0),
        ("Can I return it?", "Sale items cannot be returned.", "Sale items can be returned.", 0),
    ]
    rows = [
        {"question": question, "answers": [reference], "answer": answer} for question, reference, answer, _ in cases
    ]
    assert grade(rows) == [case[-1] for case in cases]
    with pytest.raises(LoadFailed, match="LASTTOKEN_ENTAILMENT_MODEL"):
        grade(rows, **NO_MODEL)


@pytest.mark.parametrize(
    ("question", "answer", "reference", "is_right"),
    [
        ("Which country has the peso?", "Mexico City", "Mexico", False),
        ("Where is Terre Haute?", "It is at Indiana State University.", "Indiana", False),
        ("Which element is in diamond?", "carbon dioxide", "carbon", False),
        ("Which language is Linux in?", "Objective-C", "C", False),
        ("Which film came first?", "Toy Story 2", "Toy Story", False),
        ("Who acted?", "William Shakespeare", "William Kempe", False),
        ("Who was the 43rd president?", "George H. W. Bush", "George W. Bush", False),
        ("What was the score?", "2-1", "1-2", False),
        ("Which emperor lost at Waterloo?", "Napoleon Bonaparte", "Napoleon", True),
        ("Where is Wall Street?", "In New York City.", "New York", True),
        ("Where did he study?", "Harvard University", "Harvard", True),
    ],
)
def test_the_model_tells_a_fuller_name_from_another_thing(question, answer, reference, is_right):
    assert (grade([{"question": question, "answer": answer, "answers": [reference]}]) == [1]) == is_right


def pools(question, answers, **options):
    grader, earlier = Grader("auto", **options), []
    for answer in answers:
        earlier.append((answer, grader.key(answer, question, earlier)))
    keys = [key for _, key in earlier]
    return [keys.index(key) for key in keys]


@pytest.mark.parametrize(
    ("question", "answers", "expected"),
    [
        (
            Question(CAPITAL),
            ["Canberra", "The capital of Australia is Canberra.", "Not Canberra", "Sydney"],
            [0, 0, 2, 3],
        ),
        (Question(NORTH), ["Oslo, I think", "Rome, I think", "oslo"], [0, 1, 0]),
        (Question("Who wrote it?"), ["Jane Austen", "Austen", "Paul Auster", "Tom Austen"], [0, 0, 2, 3]),
        (Question(SUM), ["10 + 3 = 13", "He has thirteen.", r"\boxed{13.0}", "10 + 3 = 14"], [0, 0, 0, 3]),
        (
            Question("Hottest?", choices=dict(zip("ABCD", PLANETS, strict=True))),
            ["B", "B. Venus", "The answer is B", "C"],
            [0, 0, 0, 3],
        ),
    ],
)
def test_votes_pool_by_rules(question, answers, expected):
    assert pools(question, answers, **NO_MODEL) == expected


def test_votes_pool_by_the_model_at_one_comparison_a_draw():
    answers = [
        "Open the settings and click the link.",
        "Go to the settings and click the link.",
        "Close the settings and delete the link.",
    ]
    model = Grader().model()
    before = model.pairs_read
    assert pools(Question("How do I reset it?"), answers) == [0, 0, 2]
    assert model.pairs_read - before <= 2 * 2


def test_any_answer_ends_off_the_main_thread_too():
    answers = [
        r"\boxed{9^{9^{9^{9}}}}",
        "9" * 10**6,
        "1 + " * 10**5,
        "\\boxed{" * 10**5,
        "not " * 10**5,
        "$" * 10**5,
        "1e999 " * 10**4,
        " " * 10**5 + "x",
        "a. " * 10**5,
        "A\n" * 10**5,
    ]
    rows = [{"answer": answer, "answers": [each]} for answer in answers for each in ("12", "Lima")]
    with ThreadPoolExecutor() as pool:
        labels = pool.submit(grade, [*rows, {"answer": r"$\sqrt4$", "answers": ["2"]}], **NO_MODEL).result(100)
    assert labels == [None, *[0] * (len(rows) - 1), 1]


def test_how_references_are_understood():
    understood = Grader().understood(["(7)", "50%", "x^2", "The Bogotá", "."], Question("?"))
    assert understood == ("number: -7", "number: 50%", "formula: x^2", "text: The Bogotá")
    assert grade([{"answer": "a", "answers": ["."]}]) == [None]
    with pytest.raises(InvalidInput, match=r"rows\[0\]: a row needs an answer"):
        grade([{"answers": ["Lima"]}])
