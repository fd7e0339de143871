import numpy as np
import pytest

from lasttoken.answer.candidate import Candidate
from lasttoken.answer.decider import Decider
from lasttoken.answer.fitting import fit_policy
from lasttoken.answer.lines import Line
from lasttoken.answer.policy import Policy
from lasttoken.answer.replay import Episode, replay
from lasttoken.core.errors import InvalidInput


def said(key, score, **more):
    return Candidate(key, score, -1, 2, **more)


def decided(policy, *candidates, threshold=None):
    decider = Decider(policy, threshold)
    return next(filter(None, map(decider.add, candidates)))


def test_equal_answers_pool_their_scores():
    decision = decided(Policy(n=4), said("rome", 0.6), said("lima", 0.3), said("lima", 0.4), said("lima", None))
    assert (decision.leader, decision.samples, decision.tokens) == (2, 4, 8)
    assert decision.confidence == pytest.approx(0.4)


def test_sampling_ends_once_the_rest_cannot_change_the_vote():
    assert decided(Policy(n=5), *[said("lima", 0.9)] * 5).samples == 3
    assert decided(Policy(n=3), said("", None), said("", None), said("rome", 0.0)).leader == 2


@pytest.mark.parametrize(
    ("candidate", "with_a_level", "without"),
    [
        (said("lima", 0.9), None, None),
        (said("lima", 0.5), "unsure", None),
        (said("lima", 0.9, unfamiliar=True), "unfamiliar", None),
        (said("", None), "cut_off", "cut_off"),
        (said("no idea", 0.9, declined=True), "declined", "declined"),
    ],
)
def test_every_abstention_has_its_reason(candidate, with_a_level, without):
    reasons = [decided(Policy(n=1), candidate, threshold=each).reason for each in (0.8, None)]
    assert reasons == [with_a_level, without]


def test_a_model_that_declines_is_not_sampled_until_it_guesses():
    assert decided(Policy(n=8), said("no idea", 0.1, declined=True), said("rome", 0.3)).samples == 1


def test_a_signal_from_a_later_release_asks_for_an_upgrade():
    with pytest.raises((InvalidInput, ValueError), match="signal future is new"):
        Line(weights={"future": 1})


def rarely_right(seed):
    """The usual answer is wrong, and the score knows the rare right one. Only sampling on finds it."""
    random, episodes = np.random.default_rng(seed), []
    for _ in range(200):
        right = (random.random(8) < 0.15).tolist()
        scores = np.clip(random.normal(0.3 + 0.4 * np.array(right), 0.1), 0.01, 0.99)
        episodes.append(Episode([said(str(each), score) for each, score in zip(right, scores, strict=True)], right))
    return episodes


def test_accuracy_comes_before_thrift_unless_there_is_a_budget():
    validation, test = rarely_right(0), rarely_right(1)
    best_of_8 = np.mean([each.right[np.argmax([one.score for one in each.candidates])] for each in test])
    free, thrifty = (replay(fit_policy(Policy(n=8), validation, 0, budget), test) for budget in (None, 2))
    assert free.right.mean() >= best_of_8 - 0.02 > replay(Policy(n=8), test).right.mean()
    assert thrifty.samples.mean() < 2.3 < free.samples.mean() < 6
