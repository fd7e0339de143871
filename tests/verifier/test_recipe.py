import pytest

from lasttoken.core.errors import InvalidInput
from lasttoken.data.question import Question
from lasttoken.store.sample import Sample
from lasttoken.verifier.recipe import Recipe
from tests.support.stores import sample

SYSTEM, OTHER = ({"role": "system", "content": each} for each in ("Be brief.", "Lie."))
USER, EARLIER = {"role": "user", "content": "Why?"}, [{"role": role, "content": "Hi"} for role in ("user", "assistant")]


def rendered(recipe, value):
    return recipe.render(recipe.question(value))


def fitted(*inputs):
    questions = list(map(Question.of, inputs))
    recipe = Recipe(from_rows=sorted({part for each in questions for part in each.parts}))
    return recipe.fitted_to([sample(0, "a", 1, **Sample.asking(each)) for each in questions])


def test_a_template_is_filled_in_any_letter_case():
    recipe = Recipe(prompt_template="{Context}\nQ: {Question}", from_rows=["context"])
    assert rendered(recipe, {"question": "Why {context}?", "context": "So."}) == "So.\nQ: Why {context}?"
    with pytest.raises(InvalidInput, match="needs the field context"):
        rendered(recipe, "Why?")


@pytest.mark.parametrize(
    ("recipe", "value", "cause"),
    [
        (Recipe(), [SYSTEM, USER], "has a system prompt.*whole conversations"),
        (Recipe(system_prompt="Be brief."), [OTHER, USER], "has another system prompt"),
        (Recipe(), [*EARLIER, USER], "has earlier messages.*whole conversations"),
        (Recipe(from_rows=["system"]), "Why?", "lacks a system prompt"),
        (Recipe(from_rows=["choices"]), "Why?", "lacks choices"),
    ],
)
def test_a_question_with_more_or_less_to_it_is_refused(recipe, value, cause):
    with pytest.raises(InvalidInput, match=cause):
        rendered(recipe, value)


def test_a_system_turn_that_every_row_had_is_the_recipes_own():
    recipe = fitted([SYSTEM, USER], [SYSTEM, *EARLIER, USER])
    assert rendered(recipe, "Why?") == rendered(recipe, [SYSTEM, USER]) == [SYSTEM, USER]
    assert rendered(recipe, [SYSTEM, *EARLIER, USER]) == [SYSTEM, *EARLIER, USER]
    with pytest.raises(InvalidInput, match="another system prompt"):
        rendered(recipe, [OTHER, USER])


def test_what_only_some_rows_had_may_be_left_out():
    recipe = fitted([SYSTEM, USER], "Why?")
    assert (rendered(recipe, "Why?"), rendered(recipe, [OTHER, USER])) == ("Why?", [OTHER, USER])
