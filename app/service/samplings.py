"""A request's sampling options, checked against the model and put in the engine's terms."""

from collections.abc import Callable
from dataclasses import fields, replace

from ..api.request import Parameters
from ..api.sampling import Options
from ..core.errors import InvalidInput
from ..engine.sampling import Sampling
from ..model.grammar import Grammar, Opening
from ..model.reasoning import PROMPT_END_TOKENS
from ..model.text import TextCodec

_NOT_WITH_A_SCHEMA = ("ignore_eos", "continue_final_message")


class Samplings:
    """The `Sampling` of each prompt of one request. What they share, a compiled schema above all, is made once."""

    def __init__(
        self, parameters: Parameters, codec: TextCodec, json_after: Opening | None, check_caller: Callable[[], None]
    ) -> None:
        self._codec, self._json_after, self._check_caller = codec, json_after, check_caller
        self._schema = parameters.answer_schema
        self.grammars: dict[str | None, Grammar] = {}
        given = {each.name: value for each in fields(Options) if (value := getattr(parameters, each.name)) is not None}
        given |= {"temperature": parameters.sampling_temperature, "stop": tuple(parameters.stop)}
        more_ends = parameters.stop_token_ids or []
        codec.check(more_ends, "parameters.stop_token_ids")
        codec.check(given.get("logit_bias", ()), "parameters.logit_bias")
        self._shared = Sampling(
            **given,
            max_new_tokens=parameters.max_new_tokens,
            end_tokens=frozenset(more_ends).union(() if parameters.ignore_eos else codec.end_tokens),
        )
        if (least := self._shared.min_tokens) > parameters.max_new_tokens:
            most = parameters.max_new_tokens
            raise InvalidInput(
                f"{least} is more than the {most} tokens that the answer may have", "parameters.min_tokens"
            )
        for name in _NOT_WITH_A_SCHEMA if self._schema is not None else ():
            if getattr(parameters, name):
                raise InvalidInput(f"JSON cannot be enforced together with {name}", "parameters.response_format")

    def of(self, prompt: list[int], room: int) -> Sampling:
        most = min(self._shared.max_new_tokens, room)
        least = min(self._shared.min_tokens, most)
        return replace(self._shared, max_new_tokens=most, min_tokens=least, grammar=self._grammar(prompt))

    def _grammar(self, prompt: list[int]) -> Grammar | None:
        if self._schema is None:
            return None
        marker = self._codec.responses.markers.awaited(self._codec.decode_known(prompt[-PROMPT_END_TOKENS:]))
        if marker not in self.grammars:
            self.grammars[marker] = Grammar(
                self._codec.grammar_vocabulary, self._schema, marker, self._json_after, self._check_caller
            )
        return self.grammars[marker]
