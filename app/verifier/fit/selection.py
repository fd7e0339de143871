"""Chooses the layer, the head and its calibration. Nothing here reads the test split.

States are standardised per dimension, and never normalised per row. Platt scaling makes the winner a probability.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...training.config import TrainerConfig
from ...training.data import TensorRows
from ...training.trainer import Trainer
from ..heads import Head, LayersHead
from ..verifier import Verifier
from .dataset import LabelledStates, Split
from .familiarity import fit_familiarity
from .logistic import PLAIN_C, calibrated, logistic_heads, tuned_head
from .network import VerifierNetwork
from .pools import across_layers
from .ranking import auroc

UNITS = {"linear": 0, "mlp": 64}
DROPOUT = 0.1
_CURVE_POINTS = 100


@dataclass(frozen=True)
class Contender:
    name: str
    layer: int
    head: Head
    auroc: float  # on validation
    c: float  # the inverse penalty of the logistic regression that it is, or started as
    run: dict[str, Any] = field(default_factory=dict)  # the loop's losses and alerts


@dataclass(frozen=True)
class Selection:
    verifier: Verifier
    chosen: Contender
    plain: Contender
    candidates: list[Contender]
    by_layer: list[Contender]
    head: Head  # the chosen one's, calibrated

    @property
    def layer_aurocs(self) -> dict[int, float]:
        return {each.layer: each.auroc for each in self.by_layer}


def select(
    data: LabelledStates,
    config: TrainerConfig,
    on_layer: Callable[[int], object] = lambda done: None,
    prepare: Callable[[Trainer], object] = lambda trainer: None,
) -> Selection:
    """A logistic regression on each layer finds the best, and the loop trains each head on from there."""
    by_layer: list[Contender] = []
    for layer in data.layers:
        on_layer(len(by_layer))
        train, validation = data.states(layer, data.distinct), data.states(layer, data.validation)
        tuned = tuned_head(train, data.distinct.labels, validation, data.validation.labels)
        by_layer.append(Contender("tuned_logistic_regression", layer, *tuned))
    start = max(by_layer, key=lambda candidate: candidate.auroc)
    plain = _plain(data)
    candidates = [plain, start, *(_trained(name, start, data, config, prepare) for name in UNITS)]
    chosen = max(candidates, key=lambda candidate: candidate.auroc)  # a tie goes to the simpler one
    head = _calibrated(chosen, data)
    known, held = (head.standardised(data.states(chosen.layer, split)) for split in (data.train, data.validation))
    verifier = Verifier(
        head,
        chosen.layer,
        **data.origin.model_dump(exclude={"layer"}),
        recipe=data.recipe,
        trained_on=data.subject if data.recipe else None,
        familiarity=fit_familiarity(known, held),
        across=_across(by_layer, data) if data.mode else None,
    )
    return Selection(verifier, chosen, plain, candidates, by_layer, head)


def _across(by_layer: list[Contender], data: LabelledStates) -> LayersHead | None:
    held = data.validation
    fitted = {each.layer: (each.head, each.head.logits(data.states(each.layer, held))) for each in by_layer}
    pool = across_layers("last", fitted, held.labels)
    weight = np.stack([each[:, 0] for each in pool.weights.values()])
    return LayersHead(weight, pool.bias, list(pool.weights)) if len(weight) > 1 else None


def _plain(data: LabelledStates) -> Contender:
    layer = data.origin.layer
    (head,) = logistic_heads(data.states(layer, data.train), data.train.labels, [PLAIN_C])
    return Contender("logistic_regression", layer, head, _validation_auroc(head, layer, data), PLAIN_C)


def _trained(
    name: str, start: Contender, data: LabelledStates, config: TrainerConfig, prepare: Callable[[Trainer], object]
) -> Contender:
    network = VerifierNetwork(
        _calibrated(start, data), float(data.distinct.labels.mean()), UNITS[name], DROPOUT, config.seed
    )
    # Hidden units start from nothing, and need as many steps as they would get if repeated answers were kept.
    repeats = max(1, len(data.train.rows) / len(data.distinct.rows)) if UNITS[name] else 1
    changes = {
        "output_dir": config.output_dir and config.output_dir / name,
        "num_epochs": round(config.num_epochs * repeats),
    }
    config = config.model_copy(update=changes)
    trainer = Trainer(
        network, _rows(data, start.layer, data.distinct), _rows(data, start.layer, data.validation), config
    )
    prepare(trainer)
    trainer.train()
    last = network.head()
    trainer.restore_best()
    # The loss punishes a head for growing too sure, which calibration mends, so the last may well rank better.
    scored = [(head, _validation_auroc(head, start.layer, data)) for head in (network.head(), last)]
    return Contender(name, start.layer, *max(scored, key=lambda each: each[1]), start.c, curves(trainer))


def curves(trainer: Trainer) -> dict[str, Any]:
    history = trainer.history
    stride = -(-len(history) // _CURVE_POINTS)
    losses = [
        {"step": first + len(steps), **{term: float(np.mean([step[term] for step in steps])) for term in steps[0]}}
        for first in range(0, len(history), stride)
        if (steps := history[first : first + stride])
    ]
    return {"losses": losses, "validation": trainer.evaluations, "alerts": trainer.alerts}


def _rows(data: LabelledStates, layer: int, split: Split) -> TensorRows:
    return TensorRows(
        state=torch.from_numpy(data.states(layer, split)),
        label=torch.from_numpy(split.labels),
        group=torch.from_numpy(split.questions),
        length=torch.tensor([sample.n_tokens for sample in split.samples]),
    )


def _calibrated(candidate: Contender, data: LabelledStates) -> Head:
    return calibrated(candidate.head, data.states(candidate.layer, data.validation), data.validation.labels)


def _validation_auroc(head: Head, layer: int, data: LabelledStates) -> float:
    return auroc(head.logits(data.states(layer, data.validation)), data.validation.labels)
