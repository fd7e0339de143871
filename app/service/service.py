"""The one service behind every route and the handler."""

import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import __version__
from ..api.request import PredictRequest
from ..core.errors import Cancelled, InvalidInput, Overloaded, Unavailable
from ..core.fingerprints import same_model
from ..core.settings import Settings
from ..core.strict import parse
from ..engine.protocol import Engine, EngineStats
from ..review.certificates import Certificates
from ..review.recorder import Recorder
from ..upstream.address import read_addresses
from ..upstream.client import upstream
from ..verifier.verifier import Verifier
from ..verifier.versions import FOLDER, Verifiers
from .budget import Budget, Share
from .call import Call, Outlets, PlainCall
from .deciding import DecidingCall
from .limits import bytes_to_start, check_limits
from .model import open_model, weights_in_folder
from .planning import RequestPlan, verifier_field
from .results import Extras
from .scored import scored_request
from .terms import PreparedRequest, rewritten, settle_terms


class Service:
    def __init__(self, settings: Settings, recorder: Recorder | None = None) -> None:
        """A replica brings a `recorder` of its own."""
        self.settings = settings
        read_addresses(settings.upstream)  # a bad one fails before the model loads
        self._verifiers = Verifiers(settings.data_dir / FOLDER)
        self._certificates = Certificates(settings.data_dir / FOLDER)
        model = open_model(_in_the_verifiers_precision(settings, self._verifiers))
        self._engine, self._facts, self.text = model.engine, model.engine.facts, model.codec
        self._revision = model.revision
        self._identity = {"model": settings.model, "fingerprint": model.fingerprint}
        self.budget = Budget(settings.max_open_reply_bytes)
        self.recorder = recorder or Recorder(
            settings.data_dir, settings.record or settings.record_plain, settings.record_mb, settings.record_days
        )
        self._calls: dict[int, Call] = {}  # that have not ended
        # Also at exit: a thread still inside torch when Python shuts down aborts the process.
        self._close = weakref.finalize(self, _close, self._calls, self._engine, self.recorder)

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
        verifier = self._verifier(name, field=None)
        is_servable = verifier.dtype == self._facts.dtype
        offers = self._certificates.offers(name, verifier) if is_servable else []
        return {"name": name, **verifier.describe(), "accuracies": offers}

    def verifier_names(self) -> list[str]:
        return self._verifiers.names()

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def submit(
        self,
        request: PredictRequest,
        extras: Extras | None = None,
        on_progress: Callable[[], None] | None = None,
        left: threading.Event | None = None,
    ) -> Call:
        """Tokenizes and compiles on the caller's thread, until `left` is set. The call must be released.

        `on_progress` runs on the engine's thread, and should only wake a reader.
        """
        check_limits(request, self.settings, self._facts.width)
        self.check_health()
        if len(self._calls) >= self.settings.max_queue:
            raise Overloaded(f"The queue is full, at its limit of {self.settings.max_queue} requests (max_queue)")

        def check_caller() -> None:
            if left and left.is_set():
                raise Cancelled("The request was cancelled.")

        share = Share(self.budget)
        try:
            call, size = self._call(request, extras, on_progress, share, check_caller)
            self.budget.check(share.size + size)
        except BaseException:
            share.close()
            raise
        calls, key = self._calls, id(call)
        calls[key] = call
        call.done.add_done_callback(lambda _: calls.pop(key))
        self.budget.reserve(share, size, call.start)
        return call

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
            call.release()

    def clear_prefix_cache(self) -> None:
        self._engine.clear_prefix_cache()

    def close(self) -> None:
        self._close()

    def _call(
        self,
        request: PredictRequest,
        extras: Extras | None,
        on_progress: Callable[[], None] | None,
        share: Share,
        check_caller: Callable[[], None],
    ) -> tuple[Call, int]:
        """And the bytes that it needs to start."""
        parameters, settings = request.parameters, self.settings
        names = filter(None, dict.fromkeys([parameters.verifier, *parameters.verifiers]))
        verifiers = {name: self._verifier(name, verifier_field(parameters, name)) for name in names}

        def planned(asked: PreparedRequest) -> tuple[RequestPlan, int]:
            check_limits(asked.request, settings, self.width)
            plan = RequestPlan(asked, verifiers, extras, self.text, self._facts, share, check_caller)
            return plan, bytes_to_start(plan, settings)

        is_recorded = parameters.decides or (
            settings.record_plain and parameters.generates and request.priority == "live"
        )
        outlets = Outlets(self._engine, self._identity, self.recorder.add if is_recorded else None, on_progress)
        if not parameters.decides:
            plan, size = planned(scored_request(request, verifiers, self.text))
            return PlainCall(plan, outlets), size

        own = parameters.verifier or ""
        terms = settle_terms(request, verifiers[own], self._certificates, self.text, self._facts.dtype)
        asked, others = terms.asked, {name: each for name, each in verifiers.items() if name != own}
        compared = scored_request(asked.request, others, self.text)
        asked.warnings += compared.warnings
        asked.unscored = compared.unscored

        def with_answers(answers: list[str]) -> RequestPlan:
            answered = asked.request.parameters.model_copy(update={"answers": answers})
            asked.request = rewritten(asked.request, list(asked.request.items), answered)
            plan, size = planned(asked)
            share.grow(size)
            return plan

        fallback = upstream(parameters.fallback, settings, "parameters.fallback") if parameters.fallback else None
        checked = upstream(extras.checked_upstream, settings, "model") if extras and extras.checked_upstream else None
        plan, size = planned(asked)
        return DecidingCall(plan, outlets, terms, fallback, (checked, with_answers) if checked else None), size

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


def _in_the_verifiers_precision(settings: Settings, verifiers: Verifiers) -> Settings:
    """`auto` is the precision of this model's verifiers, where they agree. Those that decide have the say."""
    if settings.dtype != "auto" or settings.vllm_url:
        return settings
    stored = list[Verifier]()
    for name in verifiers.names():
        with suppress(InvalidInput):
            stored.append(verifiers.get(name))
    # A Hub model's weights may not be here yet, so it goes by its name. A folder's own name may say nothing.
    model = Path(settings.model)
    found = [each for each in stored if Path(each.model).name == model.name]
    if len(found) < len(stored) and model.is_dir() and (weights := weights_in_folder(settings)):
        found = [each for each in stored if each.fingerprint.startswith(weights)]
    dtypes = {each.dtype for each in found if each.mode} or {each.dtype for each in found}
    if len(dtypes) == 1 and dtypes < {"float32", "bfloat16", "float16"}:
        return settings.model_copy(update={"dtype": dtypes.pop()})
    return settings


def _close(calls: dict[int, Call], engine: Engine, recorder: Recorder) -> None:
    for call in list(calls.values()):
        call.finish(Unavailable("The service has stopped"))
    engine.close()
    recorder.close()
