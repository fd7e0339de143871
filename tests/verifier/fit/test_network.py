import math

import numpy as np
import pytest
import torch

from lasttoken.evaluation.metrics import Bootstrap
from lasttoken.verifier.fit.logistic import calibrated
from lasttoken.verifier.fit.network import VerifierNetwork
from lasttoken.verifier.heads import Head


def identity():
    """The logit is the state's one value."""
    return Head(*(np.array(part, np.float32) for part in ([0], [1], [1], [[]], [], [], [0])))


def losses(network, logits, labels, groups):
    batch = {"state": torch.tensor(logits)[:, None], "label": torch.tensor(labels), "group": torch.tensor(groups)}
    return {name: value.item() for name, value in network.eval()(batch).items() if name != "scores"}


def test_the_five_losses():
    network = VerifierNetwork(identity(), 0.5, 0, 0.0, 0)
    logits, labels = [0.5, 0.0, 3.0, 1.0, -1.0, -2.0], [1, 0, 1, 0, 0, 0]
    scores = 1 / (1 + np.exp(-np.array(logits)))
    assert losses(network, logits, labels, [0, 0, 1, 1, 2, 2]) == pytest.approx(
        {
            "l_binary": -np.log(np.where(labels, scores, 1 - scores)).mean(),
            "l_margin": (0.5 + 0) / 2,
            "l_hard_neg": math.log(1 + math.e),
            "l_consist": 0,
            "l_confidence": ((scores - labels) ** 2).mean(),
        }
    )
    network.bias.data = torch.tensor([50.0, 50, -50, -50])
    alone = losses(network, [0.0], [1], [0])
    assert (alone["l_margin"], alone["l_hard_neg"], alone["l_consist"]) == pytest.approx((0, 0, 1 / 3))


def test_the_served_head_computes_what_the_network_does():
    torch.manual_seed(0)
    network = VerifierNetwork(identity(), 0.2, 8, 0.3, 0).eval()
    for tensor in network.state_dict().values():
        tensor.normal_()
    states = torch.randn(20, 1)
    assert network.head().logits(states) == pytest.approx(network.sub_logits(states).mean(1).detach().numpy(), abs=1e-5)


def test_calibration_repairs_scores_and_keeps_their_order():
    random = np.random.default_rng(0)
    truth = random.normal(size=4000)
    labels = (random.random(4000) < 1 / (1 + np.exp(-truth))).astype(np.float32)
    states = (5 * truth + 4)[:, None]
    logits = calibrated(identity(), states, labels).logits(states)
    assert np.abs(logits - truth).max() < 0.4
    assert Bootstrap(np.arange(4000), 0).calibration_error(1 / (1 + np.exp(-logits)), labels).value < 0.03
    assert calibrated(identity(), states, 1 - labels).weight > 0
