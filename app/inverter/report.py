"""How much of unseen texts comes back from a fully masked start, beside guesses that need no inverter."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..training.data import Batch
from .inverter import Inverter
from .network import NO_TOKEN, Network

_BLOCKS = 50
_RESAMPLES = 2000
_EXAMPLES = 10
_NEIGHBOURS_AT_ONCE = 8192

Counts = NDArray[np.float64]


def token_accuracy(guess: Tensor, truth: Tensor) -> float:
    """Places before a text's start count neither for nor against."""
    return (guess == truth)[truth != NO_TOKEN].double().mean().item()


def accuracy_by_steps(network: Network, rows: Batch) -> dict[int, float]:
    places = network.shape.places
    choices = sorted({min(steps, places) for steps in (1, 2, 4, 8)})
    return {steps: token_accuracy(network.decode(rows["embedding"], steps), rows["tokens"]) for steps in choices}


def held_out_report(inverter: Inverter, train: Batch, validation: Batch, test: Batch, seed: int) -> dict[str, Any]:
    random = np.random.default_rng(seed)
    truth, guess = test["tokens"], inverter.network.decode(test["embedding"], inverter.steps)
    tokens, counts = train["tokens"][train["tokens"] != NO_TOKEN].unique(return_counts=True)
    space, neighbours = _best_neighbours(inverter.network, train, validation, test)
    guesses = {
        "most_frequent_token": torch.full_like(truth, int(tokens[counts.argmax()])),
        "nearest_neighbour": neighbours,
        # Decoding is deterministic, so shuffling its answers is shuffling its vectors.
        "shuffled_vectors": guess[random.permutation(len(guess))],
    }
    bootstrap = BlockBootstrap(len(truth), random)
    baselines = {name: scores(each, truth, bootstrap) for name, each in guesses.items()}
    for name, each in guesses.items():
        lead = _hits(guess, truth).sum(axis=1) - _hits(each, truth).sum(axis=1)
        baselines[name] |= bootstrap.ratio("inverter_lead", lead, _hits(truth, truth).sum(axis=1))
        low, high = baselines[name]["inverter_lead_interval"]
        baselines[name]["verdict"] = "inverter wins" if low > 0 else "baseline wins" if high < 0 else "no clear winner"
    baselines["nearest_neighbour"]["space"] = space
    shown = slice(None, None, -(-len(truth) // _EXAMPLES))
    examples = zip(inverter.texts(truth[shown]), inverter.texts(guess[shown]), strict=True)
    return {
        "test": scores(guess, truth, bootstrap),
        "baselines": baselines,
        "examples": [{"text": text, "recovered": recovered} for text, recovered in examples],
    }


class BlockBootstrap:
    """95% intervals from resampling runs of consecutive chunks, since neighbours in a book share names and topics."""

    def __init__(self, rows: int, random: np.random.Generator) -> None:
        blocks = min(_BLOCKS, rows)
        self._starts = np.arange(blocks) * rows // blocks
        self._draws = random.integers(blocks, size=(_RESAMPLES, blocks))

    def ratio(self, name: str, parts: Counts, wholes: Counts) -> dict[str, Any]:
        above, below = (np.add.reduceat(each, self._starts)[self._draws].sum(axis=1) for each in (parts, wholes))
        interval = np.quantile(above / np.maximum(below, 1), [0.025, 0.975])
        return {name: float(parts.sum() / max(wholes.sum(), 1)), f"{name}_interval": interval.tolist()}


def scores(guess: Tensor, truth: Tensor, bootstrap: BlockBootstrap) -> dict[str, Any]:
    hits, present, each_row = _hits(guess, truth), _hits(truth, truth), np.ones(len(truth))
    places = [bootstrap.ratio("accuracy", *columns) for columns in zip(hits.T, present.T, strict=True)]
    return {
        **bootstrap.ratio("token_accuracy", hits.sum(axis=1), present.sum(axis=1)),
        **bootstrap.ratio("token_f1", np.array(list(map(_f1, guess.tolist(), truth.tolist()))), each_row),
        **bootstrap.ratio("exact_match", (guess == truth).all(dim=1).double().numpy(), each_row),
        "accuracy_from_end": [place["accuracy"] for place in places],
        "accuracy_from_end_interval": [place["accuracy_interval"] for place in places],
    }


def _hits(guess: Tensor, truth: Tensor) -> Counts:
    return ((guess == truth) & (truth != NO_TOKEN)).double().numpy()


def _f1(guess: list[int], truth: list[int]) -> float:
    guessed, true = (Counter(token for token in row if token != NO_TOKEN) for row in (guess, truth))
    return 2 * (guessed & true).total() / max(1, guessed.total() + true.total())


def _best_neighbours(network: Network, train: Batch, validation: Batch, test: Batch) -> tuple[str, Tensor]:
    """The baseline gets its own choice on validation: the cosine of raw states, or of whitened ones."""
    spaces = {"raw": lambda states: states, "whitened": network.whiten}

    def neighbours(space: str, rows: Batch) -> Tensor:
        project = spaces[space]
        queries, parts = project(rows["embedding"]), train["embedding"].split(_NEIGHBOURS_AT_ONCE)
        nearest = [(functional.normalize(project(part)) @ queries.T).max(dim=0) for part in parts]
        part = torch.stack([each.values for each in nearest]).argmax(dim=0)
        within = torch.stack([each.indices for each in nearest]).gather(0, part[None])[0]
        return train["tokens"][part * _NEIGHBOURS_AT_ONCE + within]

    best = max(spaces, key=lambda space: token_accuracy(neighbours(space, validation), validation["tokens"]))
    return best, neighbours(best, test)
