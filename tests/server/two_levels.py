"""Verifiers whose decisions a test can choose."""

from dataclasses import replace

from lasttoken.answer.guarantee import Cut, Guarantee
from lasttoken.answer.policy import Policy
from lasttoken.verifier.recipe import Recipe
from tests.support.random_verifier import write_verifier


def write_two_levels(folder, reply, trained_on="generated answers", **recipe):
    """For the model that gave this `/predict` reply. Every answer passes at 0.6, and none at 0.9."""
    cuts = [Cut(threshold=1, answered=40, right=40, bound=0.92), Cut(threshold=0, answered=90, right=70, bound=0.65)]
    replace(
        write_verifier(folder, reply),
        recipe=Recipe(**{"grading": "contains", "n": 1, "max_new_tokens": 32, "temperature": 0} | recipe),
        trained_on=trained_on,
        policy=Policy(n=1),
        guarantee=Guarantee(questions=100, share=0.2, samples=1, cuts=cuts),
    ).save(folder)
