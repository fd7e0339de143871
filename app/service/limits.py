"""A request's size: by its counts, before any text is tokenized, and then in values and bytes."""

from collections import Counter
from typing import TYPE_CHECKING

from ..api.request import PredictRequest
from ..core.errors import TooLarge
from ..core.settings import Settings

if TYPE_CHECKING:
    from .planning import PlannedInput, RequestPlan

# Bytes of each, as Python holds it on its way into a reply.
PROMPT_TOKEN, _VECTOR, _ROW = 48, 256, 2048
_VALUE = {"float": 5, "base64": 10, "safetensors": 13}
_NEW_TOKEN, _LOGPROB, _DESCRIBED_LOGPROB = 200, 100, 400
CHECKED_AT_ONCE = 2**26
"""Bytes of token states. Check mode drops them answer by answer, so it reads any number of answers within this."""


def check_limits(request: PredictRequest, settings: Settings, width: int) -> None:
    parameters, inputs = request.parameters, len(request.items)
    rows = inputs * (1 + len(parameters.stop) if parameters.answers else parameters.drawn)  # each end is tried
    states = rows * (1 + len(parameters.layers)) + inputs * parameters.return_prompt_state
    sizes = (
        ("inputs", inputs, "inputs", "max_inputs"),
        ("parameters.n", parameters.n, "answers per input", "max_n"),
        ("parameters.best_of", parameters.best_of, "answers per input", "max_n"),
        ("inputs", rows, "rows (inputs times n)", "max_rows"),
        ("parameters.stop", len(parameters.stop), "stop strings", "max_stop_strings"),
        ("parameters.stop", max(map(len, parameters.stop), default=0), "characters", "max_stop_length"),
        ("parameters.layers", states * width, "values in the reply (rows, layers, width)", "max_reply_values"),
    )
    for field, size, unit, setting in sizes:
        if size > (limit := getattr(settings, setting)):
            raise TooLarge(f"{size} {unit} are over the limit of {limit} ({setting})", field)


def bytes_to_start(plan: "RequestPlan", settings: Settings) -> int:
    """All that it will hold, over every round of a decision, but for its prompts and the tokens that it generates."""
    parameters, width, rows = plan.parameters, plan.facts.width, plan.parameters.drawn
    vectors = size = sure_tokens = 0
    for planned in plan.inputs:
        prompt, wanted, sampling = planned.prompt, planned.prompt.wanted, planned.prompt.sampling
        places = len(wanted.positions) + wanted.final + wanted.text + bool(wanted.span and wanted.span.mean)
        vectors += rows * places * len(wanted.layers)
        scored = len(prompt.tokens) - (wanted.logprobs_from or len(prompt.tokens))
        each = rows * _LOGPROB + _DESCRIBED_LOGPROB * plan.extras.prompt_logprobs
        size += rows * _ROW + scored * (1 + wanted.top_logprobs) * each
        sure_tokens += rows * (sampling.min_tokens if sampling.end_tokens or sampling.stop else sampling.max_new_tokens)
    plan.share.budget.check(sure_tokens * bytes_per_token(plan), "parameters.max_new_tokens")
    if parameters.position != "all":
        along = Counter[int]()
        for planned in plan.inputs:
            along[planned.item] += token_state_bytes(planned, width)
        size += min(along.total(), max(CHECKED_AT_ONCE, *along.values()))
    elif (vectors := rows * sum(map(_token_vectors, plan.inputs))) * width > (limit := settings.max_reply_values):
        raise TooLarge(
            f"all gives up to {vectors * width} values (rows, tokens, layers, width), over the limit of {limit} "
            "(max_reply_values); lower max_new_tokens, raise every, or send fewer inputs",
            "parameters.position",
        )
    running = min(len(plan.inputs) * rows, settings.max_batch_rows)
    size += sum(grammar.cost.once + running * grammar.cost.each for grammar in plan.samplings.grammars.values())
    return size + vectors * (width * _VALUE[parameters.encoding] + _VECTOR)


def token_state_bytes(planned: "PlannedInput", width: int) -> int:
    """Of those that a checker reads, which never reach a reply."""
    return _token_vectors(planned) * (width * _VALUE["float"] + _VECTOR)


def _token_vectors(planned: "PlannedInput") -> int:
    """An answer that is still to be generated counts at its cap."""
    prompt, span = planned.prompt, planned.prompt.wanted.span
    if not (span and span.every):
        return 0
    tokens = len(prompt.tokens) + prompt.sampling.max_new_tokens - span.start
    return -(-tokens // span.every) * len(prompt.wanted.layers)


def bytes_per_token(plan: "RequestPlan") -> int:
    wanted = plan.inputs[0].prompt.wanted
    logprobs = 0 if wanted.logprobs_from is None else 1 + wanted.top_logprobs
    scores = 32 * sum(bool(seat.verifier.running) for seat in plan.seats.values())
    return _NEW_TOKEN + scores + logprobs * (_LOGPROB + _DESCRIBED_LOGPROB * plan.lists_tokens)
