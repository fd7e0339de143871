"""Answers with their exact last-token states. Names load on first use, so importing the package is instant."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "BalancedPairSampler": ".training.sampling",
    "Client": ".client",
    "EmbeddingInversionDataset": ".inverter.dataset",
    "EndpointHandler": ".deploy.endpoint",
    "Inverter": ".inverter.inverter",
    "PDConfig": ".training.config",
    "PackedDataset": ".corpus.packed",
    "Settings": ".core.settings",
    "StateStore": ".store.states",
    "TensorRows": ".training.data",
    "Trainer": ".training.trainer",
    "TrainerConfig": ".training.config",
    "Verifier": ".verifier.verifier",
    "answer_questions": ".pipelines.kinds",
    "collect": ".pipelines.kinds",
    "create_dataloaders": ".inverter.dataset",
    "embed_books": ".pipelines.kinds",
    "evaluate_verifier": ".pipelines.kinds",
    "grade": ".grading.rows",
    "relabel": ".pipelines.kinds",
    "run_eval": ".pipelines.kinds",
    "stream_docs": ".corpus.documents",
    "tokenize": ".pipelines.kinds",
    "tokenize_with_overlap": ".pipelines.tokenize.function",
    "train_inverter": ".pipelines.kinds",
    "train_verifier": ".pipelines.kinds",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
