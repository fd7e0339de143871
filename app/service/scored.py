"""A request in generate or embed mode that names verifiers. An input that one cannot judge gets no score from it."""

from collections.abc import Mapping
from typing import Any

from ..api.options import Conditions
from ..api.request import Parameters, PredictRequest
from ..core.errors import InvalidInput
from ..data.question import Question
from ..data.template import Template
from ..model.text import TextCodec
from ..verifier.verifier import Verifier
from .conditions import Departure, conditions_of, departures, filled
from .questions import Unwrapper, as_input, is_conversation, is_token_ids, naming, plain
from .terms import PreparedRequest, rewritten

_SHAPE_A_DRAW = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_NAMED = 5  # causes in a warning


def scored_request(request: PredictRequest, verifiers: Mapping[str, Verifier], codec: TextCodec) -> PreparedRequest:
    """The recipe of `verifier` fills what is unset. Those of `verifiers` are only compared."""
    own = request.parameters.verifier
    views = {name: _RecipeView(each, request.parameters, codec) for name, each in verifiers.items() if each.recipe}
    asked = PreparedRequest(request, views[own].fill(request) if own in views else request)
    parameters = asked.request.parameters
    for name, view in views.items():
        found = view.departures(parameters)
        fatal = [str(each) for each in found if not each.keeps_a_score]
        causes = dict.fromkeys(fatal)
        for index, item in enumerate(asked.request.items):
            misfit = None if isinstance(item, dict) else view.misfit(item, parameters)
            causes |= dict.fromkeys([misfit] if misfit else [])
            if fatal or misfit:
                asked.unscored.add((name, index))
        shown = f"GET /verifiers/{name} shows the recipe."
        if causes:
            cause = "; ".join([*causes][:_NAMED])
            acting = {"best_of": parameters.best_of > parameters.n, "prune": parameters.prune}
            for option, is_used in (acting | {"token_scores": parameters.token_scores}).items():
                if is_used and name == own:
                    raise InvalidInput(f"needs scores, and {name} can give none: {cause}", f"parameters.{option}")
            asked.warnings.append(f"The verifier {name} gives no score where its recipe is not kept: {cause}. {shown}")
        elif found:
            cause = "; ".join(map(str, found))
            asked.warnings.append(
                f"This request departs from the recipe of the verifier {name}, so its scores may mislead: {cause}. "
                + shown
            )
        elif view.verifier.trained_on == "generated answers" and any(
            isinstance(answer, str) for answer in parameters.answers or ()
        ):
            asked.warnings.append(
                f"The verifier {name} knows only this model's own answers. Another's needs one for check mode."
            )
    return asked


class _RecipeView:
    """One verifier's view of a request."""

    def __init__(self, verifier: Verifier, parameters: Parameters, codec: TextCodec) -> None:
        assert verifier.recipe
        self.verifier, self._recipe, self._codec = verifier, verifier.recipe, codec
        self._unwrapper = Unwrapper(verifier.recipe)
        self._answering = parameters.generates or parameters.answers is not None
        self._of_texts = verifier.trained_on == "texts"
        self._is_other_kind = bool(verifier.trained_on) and self._answering == self._of_texts
        self._in_chat = not self._of_texts and codec.has_template and self._recipe.chat is not False
        self._drew = parameters.generates and verifier.trained_on == "generated answers"
        options = self._recipe.parameters("generate" if self._drew else "embed")
        self._conditions: Conditions = conditions_of(options | {"n": None})

    def fill(self, request: PredictRequest) -> PredictRequest:
        if self._is_other_kind:
            return request
        given, conditions = request.parameters, self._conditions
        if given.drawn == 1:  # the greedy answer is part of every recipe
            conditions = conditions.model_copy(update={"temperature": None})
        inputs = []
        for index, item in enumerate(request.items):
            try:
                with naming(request.field_of(index)):
                    inputs.append(item if self._is_final(item) else self._rendered(item))
            except InvalidInput:
                if isinstance(item, dict):
                    raise
                inputs.append(item)  # it is answered as it stands, with no score
        return rewritten(request, inputs, filled(given, conditions))

    def departures(self, parameters: Parameters) -> list[Departure]:
        """Whether an input goes through the chat template is for `misfit` to say."""
        idle = {"n", "prune", "prune_horizon", "chat", "max_length"}
        idle |= {"add_special_tokens"} if self._in_chat else {"enable_thinking", "chat_template_kwargs"}
        idle |= set() if parameters.sampling_temperature else set(_SHAPE_A_DRAW)
        idle |= set() if self._answering and (self._drew or self._conditions.stop) else {"stop"}
        found = departures(parameters, self._conditions, self._codec, self._drew)
        return [each for each in found if each.name not in idle and not self._is_other_kind]

    def misfit(self, item: Any, parameters: Parameters) -> str | None:
        """Why its states would be unlike those that the verifier knows."""
        codec, system = self._codec, None if self._of_texts else self._recipe.system_prompt
        if self._is_other_kind:
            kind = "answers" if self._answering else "texts"
            return f"it was trained on {self.verifier.trained_on}, and these are {kind}"
        if self._is_final(item):
            text = codec.decode_known(item) if is_token_ids(item) else item if isinstance(item, str) else ""
            in_chat = codec.is_templated(text) and not self._of_texts
            in_template = all(part in text for part in self._unwrapper.literals)
            has_system = (system or "") in text or "system" in self._recipe.from_rows
        else:
            in_chat = is_conversation(item) or (self._answering and codec.has_template and parameters.chat is not False)
            try:
                question = self._unwrapper.unwrapped(Question.of(plain(item)))
                if question and not self._of_texts:
                    self._recipe.render(question)
            except InvalidInput as error:
                return str(error)
            in_template = question is not None
            has_system = not system or (is_conversation(item) and item[0].role == "system")
        if in_chat != self._in_chat:
            return str(Departure("chat", in_chat, self._in_chat))
        if not in_template:
            return "an input is not inside the prompt_template"
        return None if has_system else "an input lacks the system_prompt"

    def _is_final(self, item: Any) -> bool:
        """Whether the caller has laid it out for the model already."""
        is_templated = isinstance(item, str) and self._codec.is_templated(item)
        return is_templated or is_token_ids(item) or (self._of_texts and is_conversation(item))

    def _rendered(self, item: Any) -> Any:
        question = self._unwrapper.unwrapped(Question.of(plain(item))) or self._recipe.question(plain(item))
        if self._of_texts:
            return Template(self._recipe.prompt_template).fill(question)
        return as_input(self._recipe.render(question))
