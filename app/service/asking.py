"""A request in answer mode, as the requests that draw its samples: bare questions, put through a verifier's recipe."""

import re
from collections.abc import Sequence
from typing import Any

from ..api.messages import Message
from ..api.request import Input, PredictRequest, input_seeds
from ..core.errors import InvalidInput
from ..model.text import TextCodec
from ..verifier.recipe import SAMPLING_TEMPERATURE
from ..verifier.verifier import Verifier
from .departures import departure_warnings

_ROUND_STRIDE = 0xD1B54A32D192ED03
_A_CHOICE = re.compile(r"^\S+\. ", re.MULTILINE)


class Asking:
    """An option that the request sets itself wins over the recipe's, and `warnings` says so."""

    def __init__(self, request: PredictRequest, verifier: Verifier, codec: TextCodec) -> None:
        parameters, name = request.parameters, request.parameters.verifier
        if not (verifier.recipe and verifier.policy):
            cause = "was not trained on answers to questions" if verifier.recipe else "has no recipe"
            remedy = "" if verifier.recipe else "; train it again from a store that collect made"
            raise InvalidInput(f"{name} {cause}, so it has no answer mode{remedy}", "parameters.verifier")
        self.recipe, self.threshold = verifier.recipe, _threshold(verifier, parameters.accuracy)
        self.is_one_string = isinstance(request.inputs, str)
        self.warnings: list[str] = []
        if parameters.details:
            raise InvalidInput("answer mode has none; logprobs and return_token_ids work", "parameters.details")

        options = self.recipe.parameters("generate")
        options |= {"n": verifier.policy.n, "temperature": options["temperature"] or SAMPLING_TEMPERATURE}
        options |= {own: getattr(parameters, own) for own in options.keys() & parameters.model_fields_set - {"mode"}}
        if not options["temperature"]:
            options["n"] = 1  # the same answer again is no second vote
        self.policy = verifier.policy.model_copy(update={"n": options["n"]})
        if self.policy.greedy and self.policy.n == 1:
            options["temperature"] = 0
        calibrated = {"prune": bool(rule := verifier.policy.pruning), "prune_horizon": rule and rule.horizon}
        if "prune" not in parameters.model_fields_set or (parameters.prune and not parameters.prune_horizon and rule):
            options |= calibrated
        inputs: list[Input] = [self._input(item, _field(request, index)) for index, item in enumerate(request.items)]
        self.whole = PredictRequest.model_construct(
            inputs=inputs, parameters=parameters.model_copy(update=options), priority=request.priority
        )
        """All that may be drawn, as one request in generate mode."""

        departed = departure_warnings(self.whole, name or "", verifier, codec)
        self.warnings = [*dict.fromkeys(self.warnings), *departed]
        if self.threshold is not None and self.policy.n != verifier.policy.n:
            self.warnings.append(f"The accuracy is guaranteed only at n {verifier.policy.n}, and n is {self.policy.n}.")
        elif self.threshold is not None and departed:
            self.warnings.append("The accuracy is guaranteed only under the recipe.")
        elif self.threshold is not None and self.whole.parameters.model_dump(include=set(calibrated)) != calibrated:
            self.warnings.append("The accuracy is guaranteed only where prune is left to the verifier.")
        self._seeds = None if parameters.seed is None else input_seeds(parameters.seed, len(inputs))
        if self._seeds is not None and len(self._seeds) != len(inputs):
            raise InvalidInput(f"{len(self._seeds)} given for {len(inputs)} inputs", "parameters.seed")

    def round(self, number: int, questions: Sequence[int]) -> PredictRequest:
        """One more answer to each of these. A seeded question gets the same ones whatever else is asked."""
        options: dict[str, Any] = {"n": 1}
        if self._seeds:
            options["seed"] = [(self._seeds[each] + number * _ROUND_STRIDE) % 2**64 for each in questions]
        if self.policy.greedy and number == 0:
            options["temperature"] = 0
        inputs, parameters = [self.whole.items[each] for each in questions], self.whole.parameters
        return self.whole.model_copy(update={"inputs": inputs, "parameters": parameters.model_copy(update=options)})

    def _input(self, item: Any, field: str) -> str | list[Message]:
        history: list[Message] = []
        if isinstance(item[0], Message):
            *earlier, last = item
            if last.role != "user":
                raise InvalidInput("the last message must be the user's, since it is the question", field)
            history = [each for each in earlier if self._belongs(each)]
            if len(history) < len(earlier):
                self.warnings.append("Answer mode left out earlier messages, which are no part of the recipe.")
            item = last.for_template()["content"]
        if not isinstance(item, str):
            raise InvalidInput("answer mode takes questions as text, not token ids", field)
        if not item.strip():
            raise InvalidInput("the question is empty", field)
        asked = self.recipe.input_for(self._prompt(item, field), [each.model_dump() for each in history])
        return asked if isinstance(asked, str) else list(map(Message.model_validate, asked))

    def _prompt(self, question: str, field: str) -> str:
        recipe, template = self.recipe, self.recipe.prompt_template or "{question}"
        if "choices" in recipe.from_rows and not _A_CHOICE.search(question):
            self.warnings.append('The verifier was trained on multiple choices: add a line "A. text" for each.')
        if columns := ", ".join(recipe.template_columns):
            if not recipe.wraps(question):
                cause = f"the verifier's prompt_template needs each row's own {columns}"
                raise InvalidInput(f"{cause}, so send it filled in: {template!r:.300}", field)
            return question
        if template.partition("{question}")[0].strip() and recipe.wraps(question):
            self.warnings.append("A question is inside the prompt_template already: answer mode takes bare questions.")
        return template.replace("{question}", question)

    def _belongs(self, turn: Message) -> bool:
        """Whether the training prompts had such a turn before their question."""
        if turn.role != "system":
            return "messages" in self.recipe.from_rows
        return "system" in self.recipe.from_rows or turn.for_template()["content"] == self.recipe.system_prompt


def _field(request: PredictRequest, index: int) -> str:
    return f"inputs[{index}]" if request.items is request.inputs else "inputs"


def _threshold(verifier: Verifier, accuracy: float | None) -> float | None:
    if accuracy is None:
        return None
    if verifier.guarantee is None:
        cause = "none can be promised, since the verifier was not calibrated on answers that the model generated"
        raise InvalidInput(f"{cause}; collect questions with reference answers", "parameters.accuracy")
    return verifier.guarantee.cut(accuracy).threshold
