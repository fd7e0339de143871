"""A request's size: by its counts, before any text is tokenized, and then in values and bytes."""

from typing import TYPE_CHECKING

from ..api.request import PredictRequest
from ..core.errors import TooLarge
from ..core.settings import Settings

if TYPE_CHECKING:
    from .planning import Plan

# Bytes of each, as Python holds it on its way into a reply.
PROMPT_TOKEN, _VALUE, _VECTOR, _ROW = 48, 6, 256, 2048
_NEW_TOKEN, _LOGPROB, _DESCRIBED_LOGPROB = 200, 100, 400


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


def bytes_to_start(plan: "Plan", settings: Settings) -> int:
    """All that it will hold, over every round of a decision, but for its prompts and the tokens that it generates."""
    parameters, width = plan.parameters, plan.facts.width
    vectors = token_vectors = size = 0
    for planned in plan.inputs:
        prompt, wanted, rows = planned.prompt, planned.prompt.wanted, parameters.drawn
        places = len(wanted.positions) + wanted.final + wanted.text + bool(wanted.span and wanted.span.mean)
        vectors += rows * places * len(wanted.layers)
        if wanted.span and wanted.span.every:  # an answer counts at its cap
            tokens = len(prompt.tokens) + prompt.sampling.max_new_tokens - wanted.span.start
            token_vectors += rows * -(-tokens // wanted.span.every) * len(wanted.layers)
        scored = len(prompt.tokens) - (wanted.logprobs_from or len(prompt.tokens))
        each = rows * _LOGPROB + _DESCRIBED_LOGPROB * plan.extras.prompt_logprobs
        size += rows * _ROW + scored * (1 + wanted.top_logprobs) * each
        size += rows * len(prompt.tokens) * 8 * parameters.return_token_ids
        # What is sure to be generated is counted again as it comes, so here it is only refused early.
        sure = prompt.sampling.max_new_tokens if not prompt.sampling.end_tokens else prompt.sampling.min_tokens
        plan.share.budget.check(rows * sure * bytes_per_token(plan) * len(plan.inputs), "parameters.max_new_tokens")
    if parameters.position == "all" and (values := token_vectors * width) > (limit := settings.max_reply_values):
        raise TooLarge(
            f"all gives up to {values} values (rows, tokens, layers, width), over the limit of {limit} "
            "(max_reply_values); lower max_new_tokens, raise every, or send fewer inputs",
            "parameters.position",
        )
    running = min(len(plan.inputs) * parameters.drawn, settings.max_batch_rows)
    size += sum(grammar.cost.once + running * grammar.cost.each for grammar in plan.samplings.grammars.values())
    return size + max(vectors, token_vectors) * (width * _VALUE + _VECTOR)


def bytes_per_token(plan: "Plan") -> int:
    wanted = plan.inputs[0].prompt.wanted
    logprobs = 0 if wanted.logprobs_from is None else 1 + wanted.top_logprobs
    scores = 32 * sum(bool(seat.verifier.running) for seat in plan.seats.values())
    return _NEW_TOKEN + scores + logprobs * (_LOGPROB + _DESCRIBED_LOGPROB * plan.lists_tokens)
