"""What returning the final token's state adds to a 128-token generation."""

import statistics
from collections.abc import Iterator
from itertools import islice

from ..plan import CannotRun, Inputs, Record
from ..servers import Server, lasttoken_server
from ..streams import stream_predict

_NEW_TOKENS, _PAIRS = 128, 5


def measure(inputs: Inputs) -> Iterator[Record]:
    workload = inputs.workloads["answers"]
    with lasttoken_server("--model", inputs.plan.model) as server:
        stream_predict(server, (workload.warm_up or workload).prompts[0], max_new_tokens=8)
        pairs = list(islice(_pairs(server, workload.prompts), _PAIRS))
    if not pairs:
        raise CannotRun(f"no answer reached {_NEW_TOKENS} tokens")
    yield {
        "kind": "state-cost",
        "tokens": _NEW_TOKENS,
        "pairs": len(pairs),
        "added_seconds": statistics.median(added for added, _ in pairs),
        "generation_seconds": statistics.median(total for _, total in pairs),
    }


def _pairs(server: Server, prompts: list[list[int]]) -> Iterator[tuple[float, float]]:
    """The same greedy answer with and without the extra step, which `position: prompt` does not need.

    The two differ only in the wait for the last event. Whole timings vary by more than that.
    """
    for prompt in prompts:
        server.clear_prefix_cache()
        without = stream_predict(server, prompt, max_new_tokens=_NEW_TOKENS, position="prompt")
        if len(without.tokens) == _NEW_TOKENS:
            server.clear_prefix_cache()
            with_state = stream_predict(server, prompt, max_new_tokens=_NEW_TOKENS)
            yield with_state.gaps[-1] - without.gaps[-1], without.arrivals[-1]
