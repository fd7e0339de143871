"""A long request as several short ones, whose replies join to the reply of the whole."""

from collections.abc import Callable, Iterable, Iterator
from multiprocessing.pool import ThreadPool

from rich.console import Console
from rich.progress import track

from ..api.reply import join_replies
from ..api.request import PredictRequest
from ..core.errors import InvalidInput, TooLarge
from .connection import Body

_IN_FLIGHT = 2  # the next part keeps the batch full while the last rows of this one finish


class RequestParts:
    def __init__(self, body: Body, request: PredictRequest, rows_per_part: int, send: Callable[[Body], Body]) -> None:
        parameters, count = request.parameters, len(request.items)
        lists = {"seed": request.seeds(), "answers": parameters.answers}
        self._per_input = {name: values for name, values in lists.items() if values is not None}
        size = max(1, rows_per_part // parameters.drawn)
        self._spans = [range(count)[start : start + size] for start in range(0, count, size)]
        self._body = body
        self._send = send

    def __iter__(self) -> Iterator[Body]:
        """Each part's reply, in order."""
        # Unlike an executor's, this pool's threads do not hold up Ctrl-C until their request is answered.
        with ThreadPool(_IN_FLIGHT) as pool:
            yield from pool.imap(self._reply, self._spans)

    def tracked(self) -> Iterable[Body]:
        """The same, with a progress bar where someone can see one."""
        console = Console(stderr=True)
        if len(self._spans) == 1 or not (console.is_terminal or console.is_jupyter):
            return self
        return track(self, f"{self._spans[-1].stop} inputs", total=len(self._spans), console=console)

    def _reply(self, span: range) -> Body:
        cut = slice(span.start, span.stop)
        parameters = (self._body.get("parameters") or {}) | {name: rows[cut] for name, rows in self._per_input.items()}
        try:
            return self._send(self._body | {"inputs": self._body["inputs"][cut], "parameters": parameters})
        except InvalidInput as error:
            if isinstance(error, TooLarge) and len(span) > 1:
                middle = len(span) // 2
                return join_replies([self._reply(span[:middle]), self._reply(span[middle:])])
            if span.start:
                cause = f"{error.args[0]} (in the part that starts at input {span.start})"
                raise type(error)(cause, error.field) from None
            raise
