"""The one service behind every route and the handler."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .. import __version__
from ..api.request import PredictRequest
from ..core.errors import InvalidInput, Overloaded
from ..core.fingerprints import same_model
from ..core.settings import Settings
from ..core.strict import parse
from ..engine.protocol import EngineStats
from ..verifier.verifier import Verifier, Verifiers
from .answering import AnswerCall
from .asking import Asking
from .call import Call
from .departures import departure_warnings
from .limits import check_limits, check_token_states
from .model import open_model
from .planning import Plan, verifier_field
from .results import Extras


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        model = open_model(settings)
        self._engine, self._facts, self.text = model.engine, model.engine.facts, model.codec
        # Also at exit: a thread still inside torch when Python shuts down aborts the process.
        self._close = weakref.finalize(self, self._engine.close)
        self._verifiers = Verifiers(settings.data_dir / "verifiers")
        self._revision = model.revision
        self._identity = {"model": settings.model, "fingerprint": model.fingerprint}

    def check_health(self) -> None:
        self._engine.check_health()

    def info(self) -> dict[str, Any]:
        facts = self._facts
        return {
            **self._identity,
            "revision": self._revision,
            "device": facts.device,
            "dtype": facts.dtype,
            "quantize": self.settings.quantize,
            "runner": facts.runner,
            "runner_reason": facts.runner_reason,
            "kernels": facts.kernels,
            "layers": facts.depth,
            "layers_on_offer": [n for n in range(facts.depth + 1) if facts.layers is None or n in facts.layers],
            "width": facts.width,
            "context_length": facts.context,
            "verifiers": self._verifiers.names(),
            "chat_template": self.text.has_template,
            "limits": {
                "context_length": facts.context,
                "kv_cache_tokens": self.stats().kv_capacity_tokens,
                "max_batch_tokens": facts.max_batch_tokens,
                **self.settings.limits(),
            },
            "version": __version__,
        }

    @property
    def width(self) -> int:
        return self._facts.width

    def tokenizer_info(self) -> dict[str, Any]:
        tokenizer = self.text.tokenizer
        return {
            **{name: getattr(tokenizer, name) for name in ("eos_token", "bos_token", "pad_token", "unk_token")},
            "chat_template": tokenizer.get_chat_template() if self.text.has_template else None,
        }

    def verifiers(self) -> list[dict[str, Any]]:
        described = []
        for name in self._verifiers.names():
            try:
                described.append(self.verifier(name))
            except InvalidInput as error:
                described.append({"name": name, "recipe": None, "quality": None, "accuracies": [], "error": str(error)})
        return described

    def verifier(self, name: str) -> dict[str, Any]:
        return {"name": name, **self._verifier(name, field=None).describe()}

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def submit(
        self, request: PredictRequest, extras: Extras | None = None, on_progress: Callable[[], None] | None = None
    ) -> Call:
        """Tokenizes on the caller's thread. `on_progress` runs on the engine's, and should only wake a reader."""
        check_limits(request, self.settings, self._facts.width)
        if self.stats().open_requests >= self.settings.max_queue:
            raise Overloaded(f"The queue is full, at its limit of {self.settings.max_queue} requests (max_queue)")
        parameters = request.parameters
        names = filter(None, dict.fromkeys([parameters.verifier, *parameters.verifiers]))
        verifiers = {name: self._verifier(name, verifier_field(parameters, name)) for name in names}
        if parameters.mode == "answer":
            return self._answer(request, extras or Extras(), verifiers, on_progress)
        warnings = [
            each for name in verifiers for each in departure_warnings(request, name, verifiers[name], self.text)
        ]
        return Call(self._plan(request, extras, verifiers, warnings), self._engine, self._identity, on_progress)

    def predict(self, body: Any) -> dict[str, Any]:
        request = parse(PredictRequest, body)
        if request.stream:
            raise InvalidInput("a handler cannot stream; run `lasttoken serve` or the container", "stream")
        if request.parameters.encoding == "safetensors":
            raise InvalidInput("a handler replies in JSON, so it has no safetensors; use base64", "parameters.encoding")
        call = self.submit(request)
        try:
            return call.reply()
        finally:
            call.cancel()  # on Ctrl-C

    def clear_prefix_cache(self) -> None:
        self._engine.clear_prefix_cache()

    def close(self) -> None:
        self._close()

    def _plan(
        self, request: PredictRequest, extras: Extras | None, verifiers: dict[str, Verifier], warnings: list[str]
    ) -> Plan:
        plan = Plan(request, extras, self.text, self._facts, verifiers)
        check_token_states(plan.engine_request, self.settings, self._facts.width)
        plan.warnings += warnings
        return plan

    def _answer(
        self,
        request: PredictRequest,
        extras: Extras,
        verifiers: dict[str, Verifier],
        on_progress: Callable[[], None] | None,
    ) -> Call:
        asking, extras = (
            Asking(request, verifiers[request.parameters.verifier or ""], self.text),
            replace(extras, voting=True),
        )
        check_limits(asking.whole, self.settings, self._facts.width)

        def plan(number: int, questions: list[int], rivals: tuple[float, ...]) -> Plan:
            return self._plan(
                asking.round(number, questions), replace(extras, rivals=rivals), verifiers, asking.warnings
            )

        return AnswerCall(asking, plan, self._engine, self._identity, on_progress)

    def _verifier(self, name: str, field: str | None) -> Verifier:
        verifier = self._verifiers.get(name)
        if not same_model(verifier.fingerprint, self._identity["fingerprint"]):
            raise InvalidInput(
                f"{name} was trained for another model ({verifier.model}, fingerprint "
                f"{verifier.fingerprint}); this one has the fingerprint {self._identity['fingerprint']}",
                field,
            )
        if (width := verifier.head.mean.size) != self.width:
            raise InvalidInput(f"{name} reads states of width {width}, and this model's have {self.width}", field)
        return verifier
