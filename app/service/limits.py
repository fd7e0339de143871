"""Size limits. All but the last are checked before any text is tokenized."""

from ..api.request import PredictRequest
from ..core.errors import TooLarge
from ..core.settings import Settings
from ..engine.protocol import Request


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


def check_token_states(request: Request, settings: Settings, width: int) -> None:
    """Every answer counts at its cap, since the states are held until the reply is sent."""
    vectors = 0
    for prompt in request.prompts:
        if (span := prompt.wanted.span) and span.every:
            tokens = len(prompt.tokens) + prompt.sampling.max_new_tokens - span.start
            vectors += request.n * -(-tokens // span.every) * len(prompt.wanted.layers)
    if (values := vectors * width) > (limit := settings.max_reply_values):
        raise TooLarge(
            f"all gives up to {values} values (rows, tokens, layers, width), over the limit of {limit} "
            "(max_reply_values); lower max_new_tokens, raise every, or send fewer inputs",
            "parameters.position",
        )
