from lasttoken.answer.policy import Candidate, Policy, vote


def after(*answers):
    return vote([Candidate(form, score, -1, 2) for form, score in answers], 0)


def test_equal_answers_pool_their_scores():
    standing = after(("rome", 0.6), ("lima", 0.3), ("lima", 0.4), ("lima", None))
    assert (standing.leader, standing.score) == (2, 0.4)


def test_a_cut_off_answer_never_leads_a_finished_one():
    assert after(("lima", None), ("lima", None), ("rome", 0.0)).leader == 2
    assert Policy(n=2).confidence(after(("lima", None))) is None


def test_sampling_ends_once_the_rest_cannot_change_the_vote():
    policy, sure = Policy(n=5), [("lima", 0.9)]
    assert [policy.is_done(after(*sure * count)) for count in (1, 2, 3)] == [False, False, True]
    assert [policy.is_done(after(*[("lima", None)] * count)) for count in (4, 5)] == [False, True]
