"""Turns a valid request into the engine's, and records how to read each row back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..answer.pruning import Pruning
from ..api.options import AnyPosition, Position
from ..api.request import Parameters
from ..core.errors import ContextExceeded, InvalidInput
from ..engine.protocol import BEFORE_NORM, EngineFacts, Prompt, Span, Wanted
from ..model.text import TextCodec
from ..verifier.scorer import NO_RUNNING_HEAD
from ..verifier.verifier import Verifier
from .budget import Share
from .limits import PROMPT_TOKEN
from .prompts import PromptEncoder, Spelling
from .results import Extras, Token
from .samplings import Samplings
from .scoring import seat_verifiers
from .terms import PreparedRequest, precision_gap


@dataclass
class PlannedInput:
    """What the `n` rows of one input share."""

    prompt: Prompt  # in embed mode it goes on with the answer
    prompt_ids: list[int]
    known_positions: dict[Position, int]
    item: int  # which of the request's inputs: a supplied answer may be read in several spellings
    cut: bool = False
    answer: str = ""  # that was supplied as text
    token_ends: list[int] | None = None
    described: list[Token] = field(default_factory=list)  # its scored tokens, once a row has asked for them


def engine_layer(facts: EngineFacts, layer: int, final_norm: bool, field: str = "parameters.layers") -> int:
    if not -facts.depth - 1 <= layer <= facts.depth:
        raise InvalidInput(f"{layer} is outside this model's {-facts.depth - 1} to {facts.depth}", field)
    layer %= facts.depth + 1
    found = layer if layer < facts.depth or final_norm else BEFORE_NORM
    if found == BEFORE_NORM and not facts.has_final_norm:
        raise InvalidInput("this model's last state does not come from a final norm", "parameters.final_norm")
    if facts.layers is not None and found not in facts.layers:
        what = "the state before the final norm" if found == BEFORE_NORM else f"layer {layer}"
        raise InvalidInput(f"{what} is not on offer: {facts.layers_reason}", field)
    return found


def verifier_field(parameters: Parameters, name: str) -> str:
    return "parameters.verifier" if name == parameters.verifier else "parameters.verifiers"


def _pruning(parameters: Parameters, verifier: Verifier) -> Pruning | None:
    """Also refuses what needs a running head, where there is none."""
    for option in ("token_scores", "prune"):
        if getattr(parameters, option) and not verifier.running:
            raise InvalidInput(f"{parameters.verifier} {NO_RUNNING_HEAD}", f"parameters.{option}")
    if not parameters.prune:
        return None
    if horizon := parameters.prune_horizon:
        return (verifier.pruning or Pruning(horizon=horizon)).model_copy(update={"horizon": horizon})
    if not verifier.pruning:
        raise InvalidInput(f"{parameters.verifier} has no calibrated horizon; set prune_horizon", "parameters.prune")
    return verifier.pruning


class RequestPlan:
    """Made once for a request, however many answers a decision draws."""

    def __init__(
        self,
        asked: PreparedRequest,
        verifiers: Mapping[str, Verifier],
        extras: Extras | None,
        codec: TextCodec,
        facts: EngineFacts,
        share: Share,
        check_caller: Callable[[], None],
    ) -> None:
        self.asked, self.codec, self.facts, self.share = asked, codec, facts, share
        self.request = request = asked.request
        self.parameters = parameters = request.parameters
        self.extras = extras or Extras()
        self.lists_tokens = parameters.details or (parameters.logprobs and bool(extras) and not parameters.decides)
        self.verifier = verifier = verifiers.get(parameters.verifier or "")
        self._warnings = [*self.extras.warnings, *asked.warnings]

        self.last_layer = engine_layer(facts, -1, parameters.final_norm, "parameters.final_norm")
        self.more_layers = {layer: engine_layer(facts, layer, parameters.final_norm) for layer in parameters.layers}
        layers = {self.last_layer, *self.more_layers.values()}
        self._positions: set[AnyPosition] = {parameters.position}
        if parameters.return_prompt_state:
            self._positions.add("prompt")
        self.seats, self._projection = seat_verifiers(
            verifiers,
            lambda name, layer: engine_layer(
                facts, layer, verifiers[name].final_norm, verifier_field(parameters, name)
            ),
        )
        layers.update(seat.layer for seat in self.seats.values())
        self._positions.update(each.position for each in verifiers.values())
        self.ranks = bool(verifier and not verifier.classes)  # its scores say which row is best
        self.pruning = _pruning(parameters, verifier) if verifier else None
        self.deciding_layers: dict[int, int] = {}
        """From a layer that a decision reads to the engine's."""
        if verifier and parameters.decides:
            for layer in (*verifier.layers, *([-1] if verifier.promise else [])):
                self.deciding_layers[layer] = engine_layer(facts, layer, verifier.final_norm, "parameters.verifier")
            self._positions.update(["prompt"] if verifier.promise else [])
        self._layers = tuple({*layers, *self.deciding_layers.values()})
        self.reads_tokens = bool(parameters.mode == "check" and verifier and verifier.checker)
        self._every = 1 if self.reads_tokens else parameters.every if parameters.position == "all" else 0
        as_text = parameters.answers is not None and all(isinstance(each, str) for each in parameters.answers)
        self.gives_token_ends = as_text and parameters.position == "all"
        if parameters.mode == "check" and not as_text:
            raise InvalidInput("check mode takes answers as text, not token ids", "parameters.answers")

        self._seeds = request.seeds()
        if 1 < parameters.best_of < parameters.n:
            raise InvalidInput(f"must be at least n, which is {parameters.n}", "parameters.best_of")
        if request.stream and parameters.best_of > parameters.n:
            raise InvalidInput("cannot be streamed, since the best is known only at the end", "parameters.best_of")
        if request.stream and parameters.encoding == "safetensors":
            raise InvalidInput("safetensors cannot be streamed; use base64", "parameters.encoding")
        self._encoder = PromptEncoder(codec, parameters, facts.context)
        self.samplings = Samplings(parameters, codec, self.extras.json_after, check_caller)
        self.by_item: list[list[PlannedInput]] = []
        for index, item in enumerate(request.items):
            check_caller()
            name = request.field_of(index)
            prompt = self._encoder.encode(item, name)
            if parameters.generates:
                planned = [self._generate(prompt, index, name)]
            else:
                answers = self._spellings(prompt, index)
                planned = [self._embed(prompt, each, index, name, len(answers) > 1) for each in answers]
            share.grow(PROMPT_TOKEN * sum(len(each.prompt.tokens) for each in planned))
            self.by_item.append(planned)
        self.inputs = [each for planned in self.by_item for each in planned]
        self._warnings += sorted(self._encoder.warnings)
        for name, each in verifiers.items():
            if gap := precision_gap(name, each, facts.dtype):
                self.warn(f"{gap}; its scores may be less well calibrated.")

    def warn(self, warning: str) -> None:
        self._warnings += [] if warning in self._warnings else [warning]

    @property
    def warning(self) -> str | None:
        return " ".join(self._warnings) or None

    def _generate(self, prompt: list[int], index: int, name: str) -> PlannedInput:
        parameters, context = self.parameters, self.facts.context
        room = context - len(prompt)
        if room < min(1, parameters.max_new_tokens):
            raise ContextExceeded(
                f"a prompt of {self._counted(prompt)} tokens leaves no room in the context of {context}", name
            )
        sampling = self.samplings.of(prompt, room)
        ranked_by_logprob = parameters.best_of > parameters.n and not self.ranks
        scored = parameters.logprobs or parameters.details or ranked_by_logprob or parameters.decides
        scored_from = len(prompt) if scored else None
        known: dict[Position, int] = {"prompt": len(prompt) - 1}
        if not sampling.max_new_tokens:
            known["mean"] = known["prompt"]
        wanted = Wanted(
            layers=self._layers,
            positions=self._among(known),
            span=self._span(len(prompt), sampling.max_new_tokens),
            final="final" in self._positions,
            text="text" in self._positions,
            logprobs_from=1 if self.extras.prompt_logprobs else scored_from,
            top_logprobs=self.extras.top_logprobs,
        )
        seed = self._seeds[index] if self._seeds else None
        return PlannedInput(Prompt(tuple(prompt), sampling, wanted, seed), prompt, known, index)

    def _spellings(self, prompt: list[int], index: int) -> list[Spelling]:
        """A verifier knows how its answers were generated, so a request need not say it."""
        parameters, verifier = self.parameters, self.verifier
        if parameters.answers is None:
            return [Spelling([])]
        stops = parameters.stop or (verifier.recipe.stop if verifier and verifier.recipe else [])
        trimmed = bool(verifier and verifier.trained_on == "generated answers")
        item, field = self.request.items[index], f"parameters.answers[{index}]"
        return self._encoder.spellings(item, prompt, parameters.answers[index], stops, trimmed, field)

    def _embed(self, prompt: list[int], answer: Spelling, index: int, name: str, ranked: bool) -> PlannedInput:
        parameters, item, tokens = self.parameters, self.request.items[index], prompt + answer.tokens
        limit = min(parameters.truncate or self.facts.context, self.facts.context)
        if parameters.mode == "embed" or "max_length" in parameters.model_fields_set:
            limit = min(limit, parameters.max_length)
        cut = len(tokens) > limit
        if cut and parameters.mode == "check":
            cause = f"with its answer it has {self._counted(tokens)} tokens, and {limit} can be read"
            raise ContextExceeded(f"{cause}; nothing is cut, so send only the passages that the answer rests on", name)
        if cut and self.extras.refuse_cut:
            raise ContextExceeded(f"{self._counted(tokens)} tokens are more than the {limit} that can be read", name)
        if cut:
            tokens = self._encoder.cut(item, tokens, limit)
        prompt_length = min(len(prompt), limit)
        answered = parameters.answers is not None
        known: dict[Position, int] = {
            "final": len(tokens) - 1,
            "prompt": prompt_length - 1,
            "text": self._text_position(tokens, prompt_length if answered else 1),
        }
        if answer.text_tokens is not None:
            known["text"] = min(len(prompt) + answer.text_tokens, len(tokens)) - 1
        start = prompt_length if answered else 0
        if start == len(tokens):
            known["mean"] = known["prompt"]
        wanted = Wanted(
            layers=self._layers,
            positions=self._among(known),
            span=self._span(start, len(tokens) - start),
            logprobs_from=(prompt_length if answered else 1)
            if parameters.logprobs or ranked or parameters.decides
            else None,
            top_logprobs=1,
        )
        planned = PlannedInput(Prompt(tuple(tokens), wanted=wanted), tokens[:prompt_length], known, index, cut)
        if parameters.answers and isinstance(text := parameters.answers[index], str):
            planned.answer = text
            if self._every:
                planned.token_ends = self._encoder.token_ends(prompt, answer, text)[: len(tokens) - prompt_length]
        return planned

    def _among(self, known: dict[Position, int]) -> frozenset[int]:
        return frozenset(index for position, index in known.items() if position in self._positions)

    def _span(self, start: int, most_tokens: int) -> Span | None:
        mean, every = "mean" in self._positions, self._every
        wanted = most_tokens and (mean or every or self._projection)
        return Span(start, mean, every, self._projection) if wanted else None

    def _counted(self, tokens: list[int]) -> str:
        return f"at least {len(tokens)}" if len(tokens) > 2 * self.facts.context else str(len(tokens))

    def _text_position(self, tokens: list[int], first: int) -> int:
        """The token before a closing end token, which a template may follow with white space; else the last."""
        for position in range(len(tokens) - 1, first - 1, -1):
            if tokens[position] in self.codec.end_tokens:
                return position - 1
            if not self.codec.decode_known([tokens[position]]).isspace():
                break
        return len(tokens) - 1
