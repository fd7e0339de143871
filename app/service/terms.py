"""On which terms a request is served: as its verifiers' recipes ask, or else with no promise or no score."""

from dataclasses import dataclass, field
from typing import Any

from ..answer.policy import Policy
from ..api.options import Conditions, PruneOptions
from ..api.request import Parameters, PredictRequest
from ..core.errors import InvalidInput
from ..data.question import Question
from ..model.text import TextCodec
from ..review.certificates import Certificates
from ..verifier.recipe import SAMPLING_TEMPERATURE
from ..verifier.verifier import DecidingMode, Verifier
from .conditions import conditions_of, departures, filled
from .questions import Unwrapper, as_input, is_token_ids, naming, plain


@dataclass
class PreparedRequest:
    """A request as the model will get it."""

    given: PredictRequest
    request: PredictRequest
    warnings: list[str] = field(default_factory=list)
    unscored: set[tuple[str, int]] = field(default_factory=set)  # a verifier, and an input that it cannot judge

    def as_given(self, item: int) -> Any:
        """An input as JSON. None for token ids."""
        return None if is_token_ids(given := self.given.items[item]) else plain(given)


@dataclass(frozen=True)
class Terms:
    """Of a request in answer or check mode. They are fixed at its start, so a new version cannot disturb it."""

    asked: PreparedRequest
    verifier: Verifier
    policy: Policy
    questions: list[Question]
    bare_inputs: list[Any]  # as they were sent, but out of the recipe's template
    threshold: float | None
    is_withdrawn: bool
    as_calibrated: bool
    cap: int | None  # the caller's, on the tokens of an answer that has been decided

    def messages(self, item: int) -> list[dict[str, Any]]:
        """For an upstream."""
        rendered = plain(self.asked.request.items[item])
        return [{"role": "user", "content": rendered}] if isinstance(rendered, str) else rendered


def rewritten(request: PredictRequest, inputs: list[Any], parameters: Parameters) -> PredictRequest:
    is_list = request.items is request.inputs
    return request.model_copy(update={"inputs": inputs if is_list else inputs[0], "parameters": parameters})


def precision_gap(name: str, verifier: Verifier, dtype: str) -> str | None:
    if verifier.dtype == dtype:
        return None
    return f"The verifier {name} was trained on {verifier.dtype} states, and this model runs in {dtype}"


def settle_terms(
    request: PredictRequest, verifier: Verifier, certificates: Certificates, codec: TextCodec, dtype: str
) -> Terms:
    given, name = request.parameters, request.parameters.verifier or ""
    mode: DecidingMode = "answer" if given.generates else "check"
    policy, accuracy = verifier.policy_for(mode), given.accuracy
    if given.details:
        raise InvalidInput(f"{mode} mode has none; logprobs and return_token_ids work", "parameters.details")
    if verifier.mode != mode:
        verifier.threshold(accuracy, mode)  # refuses any
    threshold = None if accuracy is None else certificates.threshold(name, verifier, accuracy)
    if (gap := precision_gap(name, verifier, dtype)) and accuracy:
        remedy = f"serve with --dtype {verifier.dtype}, or calibrate it again on answers that are collected here"
        raise InvalidInput(f"cannot be promised. {gap}: {remedy}", "parameters.accuracy")

    calibrated = _calibrated(verifier, policy, mode, given.n)
    parameters, cap = filled(given, calibrated), None
    if mode == "answer" and "max_new_tokens" in given.model_fields_set:
        cap = given.max_new_tokens
        most = calibrated.max_new_tokens if accuracy else max(cap, calibrated.max_new_tokens)
        parameters = parameters.model_copy(update={"max_new_tokens": most})
    found = departures(parameters, calibrated, codec, given.generates)
    for each in found:
        if accuracy:
            cause = f"{each}, and the accuracy holds only under the recipe; leave it out"
            raise InvalidInput(cause, f"parameters.{each.name}")
        if not each.keeps_a_score:
            cause = f"{each}, so {name} could not judge the answers; leave it out"
            raise InvalidInput(cause, f"parameters.{each.name}")
    # Unset and true differ on a prompt_template that holds the chat's own markers.
    parameters = parameters.model_copy(update={"chat": calibrated.chat})
    if not parameters.sampling_temperature:  # the same answer again is no second vote
        parameters = parameters.model_copy(update={"n": 1})

    questions, bare, inputs = _questions(request, verifier, mode)
    asked = PreparedRequest(request, rewritten(request, inputs, parameters))
    # With no accuracy, how much is spent on a question is the caller's choice.
    if causes := "; ".join(str(each) for each in found if each.name not in ("n", *PruneOptions.model_fields)):
        asked.warnings.append(f"This request departs from the recipe of {name}, so confidence may mislead: {causes}.")
    if (index := _laid_out(inputs, verifier, codec)) is not None:
        cause = "has been through the chat template, so it could hold turns that the verifier never saw"
        if accuracy:
            remedy = "send the question, or its messages. For whole prompts, collect and train with chat false"
            raise InvalidInput(f"this {cause}: {remedy}", request.field_of(index))
        asked.warnings.append(f"An input {cause}, and confidence may mislead.")
    policy = policy.model_copy(update={"n": parameters.n})
    is_withdrawn = accuracy is not None and threshold is None
    as_calibrated = not (found or gap) and index is None and verifier.mode == mode
    return Terms(asked, verifier, policy, questions, bare, threshold, is_withdrawn, as_calibrated, cap)


def _calibrated(verifier: Verifier, policy: Policy, mode: DecidingMode, n: int) -> Conditions:
    assert verifier.recipe
    if mode == "check":  # nothing is cut here, whatever its training rows were cut to
        return conditions_of(verifier.recipe.parameters("embed") | {"max_length": None, "truncate": None})
    options, rule = verifier.recipe.parameters("generate"), policy.pruning
    if max(n, policy.n) > 1 or not policy.greedy:
        options["temperature"] = options["temperature"] or SAMPLING_TEMPERATURE
    return conditions_of(options | {"n": policy.n, "prune": bool(rule), "prune_horizon": rule and rule.horizon})


def _laid_out(inputs: list[Any], verifier: Verifier, codec: TextCodec) -> int | None:
    """The first input whose own text would keep the chat template from wrapping it."""
    recipe = verifier.recipe
    assert recipe
    if recipe.chat is not None or codec.is_templated(recipe.prompt_template or ""):
        return None
    return next((at for at, item in enumerate(inputs) if isinstance(item, str) and codec.is_templated(item)), None)


def _questions(request: PredictRequest, verifier: Verifier, mode: str) -> tuple[list[Question], list[Any], list[Any]]:
    """Each input as a question, bare, and as the model gets it."""
    recipe = verifier.recipe
    assert recipe
    unwrapper, questions, bare, inputs = Unwrapper(recipe), [], [], []
    for index, item in enumerate(request.items):
        with naming(request.field_of(index)):
            if is_token_ids(item):
                raise InvalidInput(f"{mode} mode takes questions as text, not token ids")
            given = plain(item)
            question = unwrapper.unwrapped(Question.of(given)) if unwrapper.is_telling else None
            questions.append(question or recipe.question(given))
            bare.append(question.as_input() if question else given)
            inputs.append(as_input(recipe.render(questions[-1])))
    return questions, bare, inputs
