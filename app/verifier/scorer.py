"""The half of a verifier that reads states. Needs only numpy."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..answer.arrays import sigmoid
from ..answer.pruning import Pruning
from ..api.options import Position
from ..checking.head import Checker
from ..core.errors import InvalidInput
from ..store.states import Origin, StateStore, kept_tokens
from .heads import Familiarity, Floats, Head, LayersHead
from .probes import Readout, linear_head, linear_parts, running_copy
from .running import RunningHead

NO_RUNNING_HEAD = "has no running head: train it on a store that was collected with position all"


@dataclass(frozen=True, eq=False)
class Scorer:
    head: Head | Readout
    layer: int  # as transformers' hidden_states, never negative
    position: Position
    final_norm: bool
    dtype: str
    fingerprint: str
    model: str  # for messages only
    familiarity: Familiarity | None = None
    across: LayersHead | None = None  # a second opinion for the blend, from several layers
    promise: Head | None = None  # reads the last layer at the prompt's end: will any sample be right?
    running: RunningHead | None = None
    pruning: Pruning | None = None  # for best-of-n, by the running head
    checker: Checker | None = None  # reads each token of a supplied answer, in check mode

    @classmethod
    def from_linear(
        cls,
        weight: ArrayLike,
        bias: ArrayLike = 0.0,
        *,
        like: Any,
        layer: int = -1,
        classes: ArrayLike | None = None,
        regression: bool = False,
        running: bool = False,
    ) -> Self:
        """A probe on raw states. `like` is the store, client result or reply that such states came in."""
        origin, head = _origin(like), linear_head(weight, bias, classes, regression)
        if not -origin.layer - 1 <= layer <= origin.layer:
            raise InvalidInput(f"The layer {layer} is outside this model's {-origin.layer - 1} to {origin.layer}")
        layer %= origin.layer + 1
        own = running_copy(head, layer, origin.position) if running else None
        return cls(head, layer, **origin.model_dump(exclude={"layer"}), running=own)

    @classmethod
    def from_sklearn(cls, estimator: Any, *, like: Any, layer: int = -1, running: bool = False) -> Self:
        """A fitted linear model, alone or behind scalers or PCA. With two classes it scores the second."""
        return cls.from_linear(**linear_parts(estimator), like=like, layer=layer, running=running)

    @property
    def classes(self) -> list[str] | None:
        return self.head.classes if isinstance(self.head, Readout) else None

    @property
    def layers(self) -> list[int]:
        """Those whose states a decision needs."""
        return sorted({self.layer, *(layer for part in (self.across, self.checker) if part for layer in part.layers)})

    def readings(self, states: Mapping[int, ArrayLike], prompts: ArrayLike | None) -> dict[str, Floats]:
        """The logits that a policy blends with the score, by the name of their signal. States are `[rows, width]`."""
        found = {"layers": self.across.logits(states)} if self.across and states else {}
        return found | ({"promise": self.promise.logits(prompts)} if self.promise and prompts is not None else {})

    def score(self, states: ArrayLike | StateStore) -> NDArray[np.float64]:
        """For a store's rows, or for `[rows, width]` states of this layer and position.

        A probability per row; or from a probe, a number, or a probability for each of its `classes`.
        """
        if isinstance(self.head, Readout):
            return self.head.outputs(self._own(states))
        if self.running and isinstance(states, StateStore) and (self.running.decides or self._has_tokens(states)):
            return np.array([each[-1] if len(each) else 0 for each in self.token_scores(states)])
        if self.running and self.running.decides:
            raise InvalidInput("This verifier reads every token: give score a store, or use score_tokens")
        return sigmoid(self.head.logits(self._own(states)))

    def token_scores(self, store: StateStore, rows: Iterable[int] | None = None) -> list[NDArray[np.float64]]:
        """For each row, the score after each token that the store keeps of it."""
        running, offsets = self._running(), store.token_offsets
        self._check_origin(store, position="final")
        if not self._has_tokens(store):
            raise InvalidInput(
                f"The verifier reads the layers {running.layers} with every {running.every}, "
                f"and {store.path} holds {store.layers} with every {store.manifest.every}"
            )
        tokens = {layer: np.asarray(store.tokens(layer)) for layer in {*running.layers, self.layer}}
        return [
            self._scored(
                {layer: states[offsets[row] : offsets[row + 1]] for layer, states in tokens.items()},
                kept_tokens(store.samples[row].n_tokens, store.manifest.every),
                not store.samples[row].hit_cap,
            )
            for row in (range(len(store)) if rows is None else rows)
        ]

    def score_tokens(self, states: Mapping[int, ArrayLike], finished: bool = True) -> NDArray[np.float64]:
        """The score after each token of one answer, from its `[tokens, width]` states by layer."""
        if missing := {*self._running().layers, self.layer} - states.keys():
            raise InvalidInput(f"The verifier also reads the layers {sorted(missing)}")
        arrays = {layer: self._own(np.asarray(each)) for layer, each in states.items()}
        return self._scored(arrays, list(range(1, len(arrays[self.layer]) + 1)), finished)

    def unfamiliar(self, states: ArrayLike | StateStore) -> NDArray[np.bool_] | None:
        """Which states are unlike those it was trained on."""
        if self.familiarity is None:
            return None
        return self.familiarity.distances(self.head.standardised(self._own(states))) > self.familiarity.limit

    def check_fits(self, store: StateStore) -> None:
        """Raises what `score` would, and reads no states."""
        if self.running and (self.running.decides or self._has_tokens(store)):
            self.token_scores(store, rows=[])
        else:
            self._check_origin(store)
            store.file(self.layer)

    def _running(self) -> RunningHead:
        if self.running is None:
            raise InvalidInput(f"This verifier {NO_RUNNING_HEAD}")
        return self.running

    def _has_tokens(self, store: StateStore) -> bool:
        running, every = self._running(), store.manifest.every
        return bool(every) and running.every % every == 0 and {*running.layers, self.layer} <= set(store.layers)

    def _scored(self, states: Mapping[int, Floats], counts: list[int], finished: bool) -> NDArray[np.float64]:
        assert isinstance(self.head, Head)
        if not counts:
            return np.zeros(0)
        running, last = self._running(), states[self.layer]
        pools = running.pool(running.read(states), counts)[0]
        logits = running.logits(pools, counts)
        if finished:
            state = last.mean(0, np.float64, keepdims=True) if self.position == "mean" else last[-1:]
            logits[-1] = running.final_logit(pools[-1], self.head.logits(state)[0])
        return sigmoid(logits)

    def _check_origin(self, store: StateStore, **changes: Any) -> None:
        own = {name: getattr(self, name) for name in ("model", "fingerprint", "position", "final_norm")}
        if difference := store.origin.model_copy(update=own | changes).differs_from(store.origin):
            raise InvalidInput(f"The verifier cannot score {store.path}: they have {difference}")

    def _own(self, states: ArrayLike | StateStore) -> Floats:
        """A store's array knows its file, so `store.hidden` stands for its store and is not taken for this layer."""
        file = Path(getattr(states, "filename", None) or "")
        if isinstance(states, np.memmap) and file.match("layer_*.f??") and file.stem != f"layer_{self.layer}":
            store = StateStore(file.parent)
            if (states.shape, states.strides) != (store.hidden.shape, store.hidden.strides):
                raise InvalidInput(f"These rows are of {file.name}, and the verifier reads store.layer({self.layer})")
            states = store
        if isinstance(states, StateStore):
            self._check_origin(states)
            states = states.layer(self.layer)
        array = np.asarray(states, np.float32)
        if array.shape[-1:] != self.head.mean.shape:
            raise InvalidInput(f"The verifier reads states of width {self.head.mean.size}, and got {array.shape}")
        return array


def _origin(like: Any) -> Origin:
    if isinstance(like, StateStore):
        return like.origin
    values = like if isinstance(like, Mapping) else getattr(like, "__dict__", {})
    if not values.keys() >= Origin.model_fields.keys():
        raise InvalidInput(f"like must be a StateStore, a client's Result or a reply, not this {type(like).__name__}")
    return Origin.model_validate({**values, "position": "final"} if values["position"] == "all" else values)
