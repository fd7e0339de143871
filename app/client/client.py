import json
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self
from urllib.parse import quote, urlencode

from ..api.reply import join_replies
from ..api.request import PredictRequest
from ..core.errors import InvalidInput
from ..core.strict import parse
from .connection import Body, Connection, to_json
from .parts import RequestParts
from .results import Result, read_result

Conversation = Sequence[Mapping[str, Any]]
Fields = Mapping[str, Any]
Inputs = str | Conversation | Fields | Sequence[str | Conversation | Fields | Sequence[int]]


class Client:
    """Calls a lasttoken server, or a Hugging Face Endpoint that runs the handler. Threads may share one."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        admin_key: str | None = None,
        priority: Literal["live", "bulk"] = "live",
        rows_per_part: int = 256,
        retries: int = 10,
        timeout: float | None = None,
        progress: bool = True,
    ) -> None:
        if rows_per_part < 1 or retries < 0:
            raise InvalidInput("rows_per_part must be at least 1, and retries at least 0")
        key = os.environ.get("LASTTOKEN_API_KEY", "") if api_key is None else api_key
        self._connection = Connection(url, key.strip(), retries, timeout)
        self._admin_key = (admin_key or os.environ.get("LASTTOKEN_ADMIN_KEY") or key).strip()
        self._priority = priority
        self._rows_per_part = rows_per_part
        self._progress = progress

    def generate(self, inputs: Inputs, **options: Any) -> Result:
        """Answers, each with its state and its cap flag. The options are the `parameters` of `/predict`."""
        return read_result(self.predict({"inputs": inputs, "parameters": {"encoding": "base64", **options}}))

    def embed(self, inputs: Inputs, **options: Any) -> Result:
        """The state of each given text. Where one was too long, `hit_cap` is set, and the state is its start's."""
        result = self._in_mode("embed", inputs, options)
        if cut := int(result.hit_cap.sum()):
            message = (
                f"{cut} of {len(result.hit_cap)} texts were too long, and have the state of their start: see hit_cap"
            )
            warnings.warn(message, stacklevel=2)
        return result

    def answer(self, questions: Inputs, verifier: str, accuracy: float | None = None, **options: Any) -> Result:
        """One answer to each text, conversation or object of fields; or None, and then `reason` says why.

        With `fallback=NAME` that upstream answers where the verifier cannot vouch for an answer at this accuracy.
        """
        return self._in_mode("answer", questions, options | {"verifier": verifier, "accuracy": accuracy})

    def check(
        self,
        questions: Inputs,
        answers: str | Sequence[str],
        verifier: str,
        accuracy: float | None = None,
        **options: Any,
    ) -> Result:
        """Whether each of another model's answers is `accepted`, and the `spans` of it that are in doubt."""
        return self._in_mode(
            "check", questions, options | {"answers": answers, "verifier": verifier, "accuracy": accuracy}
        )

    def feedback(self, answer_id: str, label: int | None) -> None:
        """Tells a recording server that an answer was right (1) or wrong (0). None takes that back."""
        self.post("/feedback", {"answer_id": answer_id, "label": _as_label(label)})

    def review(
        self, verifier: str, accuracy: float, labels: Mapping[str, int | str | None] | None = None, **options: Any
    ) -> Body:
        """Gives these labels (1, 0 or "skip"), by `answer_id`. Returns the `items` to judge next, and the `state`.

        The options are `judge` and `finish`, and `version` and `limit`. It needs the admin key.
        """
        body: Body = {name: options.pop(name) for name in ("judge", "finish") if name in options}
        if labels:
            body["labels"] = {name: label if label == "skip" else _as_label(label) for name, label in labels.items()}
        path = f"/admin/review/{quote(verifier, safe='')}?{urlencode({'accuracy': float(accuracy), **options})}"
        return self._connection.call("POST" if body else "GET", path, body or None, key=self._admin_key)

    def predict(self, body: Mapping[str, Any]) -> Body:
        """The reply that one `/predict` request would give, however many parts it takes."""
        whole = json.loads(to_json({"priority": self._priority, **body}))  # arrays and tuples become lists
        request = parse(PredictRequest, whole)  # a bad item is refused before any part has been computed
        if request.stream:
            raise InvalidInput("the client returns whole replies", "stream")
        if len(request.items) == 1:
            return self.post("/predict", whole)
        parts = RequestParts(whole, request, self._rows_per_part, lambda part: self.post("/predict", part))
        return join_replies(list(parts.tracked() if self._progress else parts))

    def get(self, path: str) -> Any:
        """The JSON of any route, such as `/info`."""
        return self._connection.call("GET", path)

    def post(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """One call to any JSON route, sent as it is."""
        return self._connection.call("POST", path, body)

    def _in_mode(self, mode: str, inputs: Inputs, options: Mapping[str, Any]) -> Result:
        return read_result(
            self.predict({"inputs": inputs, "parameters": {"encoding": "base64", **options, "mode": mode}})
        )

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _as_label(label: object) -> int | None:
    """True and False, numpy's included, are labels too."""
    if label not in (0, 1, None):
        raise InvalidInput(f"a label is 1 for right or 0 for wrong, got {label!r:.40}")
    return None if label is None else int(label == 1)
