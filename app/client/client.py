import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

from ..api.request import PredictRequest
from ..core.errors import InvalidInput
from ..core.strict import parse
from .connection import Body, Connection, to_json
from .parts import Parts, join
from .results import Result, read_result

Conversation = Sequence[Mapping[str, Any]]
Inputs = str | Conversation | Sequence[str | Conversation | Sequence[int]]


class Client:
    """Calls a lasttoken server, or a Hugging Face Endpoint that runs the handler. Threads may share one."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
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
        self._priority = priority
        self._rows_per_part = rows_per_part
        self._progress = progress

    def generate(self, inputs: Inputs, **options: Any) -> Result:
        """Answers, each with its state and its cap flag. The options are the `parameters` of `/predict`."""
        return read_result(self.predict({"inputs": inputs, "parameters": {"encoding": "base64", **options}}))

    def embed(self, inputs: Inputs, **options: Any) -> Result:
        """The state of each given text."""
        parameters = {"encoding": "base64", **options, "mode": "embed"}
        return read_result(self.predict({"inputs": inputs, "parameters": parameters}))

    def answer(self, questions: Inputs, verifier: str, accuracy: float | None = None, **options: Any) -> Result:
        """One answer to each bare question, or None where the verifier cannot vouch for it at this accuracy."""
        own = {"mode": "answer", "verifier": verifier, "accuracy": accuracy}
        return read_result(self.predict({"inputs": questions, "parameters": {"encoding": "base64", **options, **own}}))

    def predict(self, body: Mapping[str, Any]) -> Body:
        """The reply that one `/predict` request would give, however many parts it takes."""
        whole = json.loads(to_json({"priority": self._priority, **body}))  # arrays and tuples become lists
        request = parse(PredictRequest, whole)  # a bad item is refused before any part has been computed
        if request.stream:
            raise InvalidInput("the client returns whole replies", "stream")
        if len(request.items) == 1:
            return self.post("/predict", whole)
        parts = Parts(whole, request, self._rows_per_part, lambda part: self.post("/predict", part))
        return join(list(parts.tracked() if self._progress else parts))

    def get(self, path: str) -> Any:
        """The JSON of any route, such as `/info`."""
        return self._connection.call("GET", path)

    def post(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """One call to any JSON route, sent as it is."""
        return self._connection.call("POST", path, body)

    def close(self) -> None:
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
