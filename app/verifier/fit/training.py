"""From labelled states to a whole verifier."""

from collections.abc import Callable
from dataclasses import dataclass

from ...training.config import TrainerConfig
from ...training.trainer import Trainer
from ..verifier import Verifier
from .dataset import LabelledStates
from .deciding import with_policy
from .running import Contest, with_running_head
from .selection import Selection, select
from .tokens import has_tokens


@dataclass(frozen=True)
class Trained:
    verifier: Verifier
    selection: Selection | None = None  # how its heads were chosen
    contest: Contest | None = None


def train(
    data: LabelledStates,
    config: TrainerConfig,
    budget: float | None = None,
    on_layer: Callable[[int], object] = lambda done: None,
    prepare: Callable[[Trainer], object] = lambda trainer: None,
) -> Trained:
    selection = select(data, config, on_layer, prepare)
    verifier, contest = selection.verifier, None
    is_for_spans = data.mode == "check" and any(each.spans is not None for each in data.samples)
    if has_tokens(data) and not is_for_spans:
        verifier, contest = with_running_head(data, selection, config, prepare)
    return Trained(with_policy(verifier, data, config.seed, budget), selection, contest)
