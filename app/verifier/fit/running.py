"""Heads over tokens and layers. They compete on validation: for the running score, and for the final one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from ...answer.arrays import Array
from ...answer.horizon import fit_pruning
from ...training.config import TrainerConfig
from ...training.data import TensorRows
from ...training.trainer import Trainer
from ..running import GATED, Pooling, RunningHead
from ..verifier import Verifier
from .by_length import LengthLines, fit_by_length
from .dataset import LabelledStates, Split
from .logistic import platt
from .pool_network import PoolNetwork
from .pools import TokenPool, across_layers, assemble, fit_layers, pooled
from .ranking import auroc
from .selection import Selection, curves
from .tokens import VALUES_AT_ONCE, TokenStates

LAST_TOKEN = "last_token"
_RUNNING_LAYERS = 3
_PREFIX_SHARES = (0.1, 0.25, 0.5, 1.0)
_EVALUATIONS = 10


@dataclass(frozen=True)
class Contest:
    """How the heads did on validation."""

    final: str
    running: str
    heads: dict[str, dict[str, Any]]  # each one's layers and AUROC, on finished answers
    losses: dict[str, float]  # of the running ones, over prefixes
    runs: dict[str, dict[str, Any]]  # the loop's


def with_running_head(
    data: LabelledStates, selection: Selection, config: TrainerConfig, prepare: Callable[[Trainer], object]
) -> tuple[Verifier, Contest]:
    tokens, held = TokenStates(data), data.validation
    tokens.verify(data.layers)
    pools, layers = _linear_pools(data, selection, tokens)
    spreads = {layer: tokens.spread(layer, data.train.rows) for layer in layers}
    runs: dict[str, dict[str, Any]] = {}
    for pooling in GATED:
        network = PoolNetwork(pooling, pools["prefix_mean"], spreads, tokens, float(data.train.labels.mean()))
        runs[pooling] = _train(network, pooling, data, tokens, config, prepare)
        pools[pooling] = network.pool()

    by_row, counts = (
        pooled(assemble(list(pools.values()), tokens), tokens, held.rows),
        list(map(tokens.counts, held.rows)),
    )
    values = {name: [row[:, at] for row in by_row] for at, name in enumerate(pools)}
    lines = {name: fit_by_length(values[name], counts, held.labels, tokens.skipped) for name in ("prefix_mean", *GATED)}
    running = min(lines, key=lambda name: lines[name].loss)

    ends = {name: np.array([row[-1] for row in rows]) for name, rows in values.items()}
    ends[LAST_TOKEN] = selection.head.logits(data.states(selection.verifier.layer, held))
    mixes = _mixes(ends, held.labels)
    logits = {name: np.sum([ends[part] * factor for part, factor in mix.items()], 0) for name, mix in mixes.items()}
    aurocs = {name: auroc(each, held.labels) for name, each in logits.items()}
    final = max(aurocs, key=aurocs.__getitem__)  # a tie goes to the simpler one
    slope, offset = (1, 0) if final == LAST_TOKEN else platt(logits[final], held.labels)
    mix = {part: factor * slope for part, factor in mixes[final].items()}

    read = {name: list(pool.weights) for name, pool in pools.items()} | {LAST_TOKEN: [selection.verifier.layer]}
    heads = {
        name: {"layers": sorted({layer for part in parts for layer in read[part]}), "auroc": aurocs[name]}
        for name, parts in mixes.items()
    }
    contest = Contest(final, running, heads, {name: each.loss for name, each in lines.items()}, runs)
    verifier = replace(selection.verifier, running=_calibrated(pools, tokens, running, lines[running], mix, offset))
    questions = tokens.by_question(verifier, held, data.questions.validation)
    return replace(verifier, pruning=fit_pruning(questions, tokens.every)), contest


def _linear_pools(
    data: LabelledStates, selection: Selection, tokens: TokenStates
) -> tuple[dict[str, TokenPool], list[int]]:
    """Also the layers whose means do best, which are those that the running heads read."""
    train, held = data.train, data.validation

    def means(layer: int, shares: tuple[float, ...] = (1,)) -> tuple[Array, Array]:
        first, second = (tokens.means(layer, split.rows, shares).reshape(-1, tokens.width) for split in (train, held))
        return first, second

    lasts = {each.layer: (each.head, each.head.logits(data.states(each.layer, held))) for each in selection.by_layer}
    wholes = fit_layers(data.layers, means, train.labels, held.labels)
    layers = sorted(wholes, key=lambda layer: -auroc(wholes[layer][1], held.labels))[:_RUNNING_LAYERS]
    repeated = [split.labels.repeat(len(_PREFIX_SHARES)) for split in (train, held)]
    prefixes = fit_layers(layers, lambda layer: means(layer, _PREFIX_SHARES), *repeated)
    pools = {
        "layers": across_layers("last", lasts, held.labels),
        "mean": across_layers("mean", wholes, held.labels),
        "prefix_mean": TokenPool.averaging("mean", {layer: (head, 1) for layer, (head, _) in prefixes.items()}),
    }
    return pools, layers


def _train(
    network: PoolNetwork,
    name: Pooling,
    data: LabelledStates,
    tokens: TokenStates,
    config: TrainerConfig,
    prepare: Callable[[Trainer], object],
) -> dict[str, Any]:
    def rows(split: Split) -> TensorRows:
        columns = {"row": split.rows, "label": split.labels, "group": split.questions}
        return TensorRows(**{name: torch.from_numpy(column) for name, column in columns.items()})

    row_values = tokens.sizes[data.train.rows].mean() * tokens.width * len(network.layers)
    batch_size = max(2, min(config.batch_size, int(VALUES_AT_ONCE / row_values)))
    steps = config.num_epochs * -(-len(data.train.rows) // batch_size)
    changes = {
        "output_dir": config.output_dir and config.output_dir / name,
        "batch_size": batch_size,
        "eval_every_n_steps": min(config.eval_every_n_steps, -(-steps // _EVALUATIONS)),
        "pd_config": config.pd_config.model_copy(update={"thresholds": {}}),  # they name the last-token losses
    }
    trainer = Trainer(network, rows(data.train), rows(data.validation), config.model_copy(update=changes))
    prepare(trainer)
    trainer.train()
    trainer.restore_best()
    return curves(trainer)


def _mixes(ends: dict[str, Array], labels: Array) -> dict[str, dict[str, float]]:
    """The rivals for the final score, simplest first, each as factors of its parts."""
    gated = max(GATED, key=lambda name: auroc(ends[name], labels))
    combined = {name: platt(ends[name], labels)[0] for name in (LAST_TOKEN, "layers", "mean", gated)}
    return {name: {name: 1.0} for name in (LAST_TOKEN, "layers", "mean", *GATED)} | {"combined": combined}


def _calibrated(
    pools: dict[str, TokenPool],
    tokens: TokenStates,
    running: str,
    lines: LengthLines,
    mix: dict[str, float],
    offset: float,
) -> RunningHead:
    """With only the pools that won something."""
    names = [name for name in pools if name == running or name in mix]
    by_length = [*(lines.factors * (name == running) for name in names), lines.offsets]
    return replace(
        assemble([pools[name] for name in names], tokens),
        lengths=lines.lengths.astype(np.float32),
        by_length=np.stack(by_length, 1).astype(np.float32),
        at_end=np.array([*(mix.get(name, 0) for name in (*names, LAST_TOKEN)), offset], np.float32),
    )
