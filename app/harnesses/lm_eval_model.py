"""lasttoken as an lm-eval model that remembers each answer. It tokenizes as the `hf` back end does."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from ..api.options import SamplingOptions
from ..api.request import PredictRequest
from ..client.connection import Body
from ..client.parts import RequestParts
from ..client.predictor import Predictor
from ..core.errors import ContextExceeded, InvalidInput
from ..core.strict import parse
from .options import EvalOptions
from .recording import Answer, Spool

Ids = list[int]
OnProgress = Callable[[float, float, str], None]
_ROWS_PER_PART = 256
_SAMPLING = SamplingOptions.model_fields.keys() - {"stop"}  # a task names its own `until`
_NEUTRAL = {"num_beams": 1}


class RecordingLM(TemplateLM):
    def __init__(
        self,
        model: Predictor,
        predict: Callable[[Body], Body],
        settings: EvalOptions,
        spool: Spool,
        progress: OnProgress,
    ) -> None:
        super().__init__()
        self.info, self._tokenizer_info = model.info(), model.tokenizer_info()
        self._predict, self._progress = predict, progress
        self._settings = settings
        self._spool = spool
        self._tokenize = lru_cache(256)(model.tokenize)  # the choices of a question share their context
        self._answers: dict[int, list[Answer]] = defaultdict(list)
        self.max_length: int = self.info["context_length"]
        self.truncated_prompts = 0

    def answers_to(self, request: Instance) -> list[Answer]:
        """One for each of the request's repeats."""
        return self._answers[id(request)]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        alike = defaultdict(list)
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(index)
        # All are checked before any is run.
        plans = [(indices, *self._plan([requests[index] for index in indices])) for indices in alike.values()]
        texts = [""] * len(requests)
        marker = self._settings.think_end_token
        for indices, prompts, parameters in plans:
            # Reasoning may hold a stop string, so with a marker they apply only afterwards.
            answers = self._run(prompts, parameters | ({"stop": []} if marker else {}))
            for index, answer in zip(indices, answers, strict=True):
                self.answers_to(requests[index]).append(answer)
                texts[index] = postprocess_generated_text(answer.text, parameters["stop"], marker)
        return texts

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        answers = super().loglikelihood(requests, disable_tqdm=True)
        for request, answer in zip(requests, answers, strict=True):
            self.answers_to(request).append(replace(answer, text=request.args[1]))
        return [(answer.logprob, answer.greedy) for answer in answers]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        windows = [self._windows(request.args[0]) for request in requests]
        scored = iter(self._loglikelihood_tokens([(None, *window) for each in windows for window in each]))
        totals = []
        for request, each in zip(requests, windows, strict=True):
            answers = list(islice(scored, len(each)))
            totals.append(sum(answer.logprob for answer in answers))
            if answers:
                n_tokens = sum(answer.n_tokens for answer in answers)
                whole = replace(answers[-1], text=request.args[0], n_tokens=n_tokens, logprob=totals[-1])
                self.answers_to(request).append(whole)
        return totals

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Ids:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self._prefix_token)
        return list(self._tokenize(string, add_special_tokens)) if string else []

    @cached_property
    def eot_token_id(self) -> int:
        return self.tok_encode(self._tokenizer_info["eos_token"], False)[0]

    @cached_property
    def prefix_token_id(self) -> int:
        return self.tok_encode(self._prefix_token, False)[0]

    @property
    def tokenizer_name(self) -> str:
        return self.info["fingerprint"]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = {name: value for name, value in self._tokenizer_info.items() if value}
        if "chat_template" not in variables:
            raise InvalidInput("apply_chat_template: this model has no chat template")
        if self._settings.enable_thinking is not None:
            variables["enable_thinking"] = self._settings.enable_thinking
        try:
            (text,), _ = render_jinja_template(
                [chat_history],
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **variables,
            )
        except TemplateError as error:
            raise InvalidInput(f"The chat template refuses this task's messages: {error}") from None
        return text

    @property
    def _prefix_token(self) -> str:
        return self._tokenizer_info.get("bos_token") or self._tokenizer_info["eos_token"]

    def _plan(self, requests: list[Instance]) -> tuple[list[Ids], dict[str, Any]]:
        """The prompts and parameters of requests that share their generation options."""
        options = dict(normalize_gen_kwargs(requests[0].args[1]))
        options.pop("do_sample")  # by now the temperature says the same
        options = {name: value for name, value in options.items() if value not in (None, _NEUTRAL.get(name))}
        parameters = {
            "max_new_tokens": options.pop("max_gen_toks"),
            "stop": [text for text in options.pop("until") if text],
            "seed": self._settings.seed,
            **{name: options.pop(name) for name in _SAMPLING if name in options},
        }
        if options:
            raise InvalidInput(f"{requests[0].task_name}: unsupported generation options: {', '.join(options)}")
        reserved = parameters["max_new_tokens"] if self._settings.truncate else 1
        prompts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        return [self._fit(prompt, reserved) for prompt in prompts], parameters

    def _windows(self, text: str) -> list[tuple[Ids, Ids]]:
        # One short of the context, since a window's last token is fed through as well, for its state.
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length - 1, 1)
        return [make_disjoint_window(window) for window in windows]

    def _loglikelihood_tokens(self, requests: Sequence[tuple[Any, Ids, Ids]], **_: Any) -> list[Answer]:
        for texts, _context, continuation in requests:
            if not continuation:
                raise InvalidInput(f"The continuation {texts[1]!r} adds no token to the prompt ...{texts[0][-80:]!r}")
        prompts = [self._fit(context or [self.prefix_token_id], len(answer)) for _, context, answer in requests]
        answers = [answer for *_, answer in requests]
        return self._run(prompts, {"mode": "embed", "answers": answers, "max_length": self.max_length})

    def _fit(self, prompt: Ids, reserved: int) -> Ids:
        room = self.max_length - reserved
        if len(prompt) <= room:
            return prompt
        if room < 1 or not self._settings.truncate:
            advice = "" if room < 1 else ": use fewer examples, or --truncate to cut the start off"
            raise ContextExceeded(
                f"A prompt of {len(prompt)} tokens and {reserved} more for its answer "
                f"exceed the model's context of {self.max_length}{advice}"
            )
        self.truncated_prompts += 1
        return prompt[-room:]

    def _run(self, prompts: list[Ids], parameters: dict[str, Any]) -> list[Answer]:
        if not prompts:
            return []
        kept = {"logprobs": True, "return_prompt_state": True, "encoding": "base64"}
        states = {"layers": self._settings.layers, "position": self._settings.position}
        body = {"inputs": prompts, "parameters": parameters | kept | states, "priority": "bulk"}
        answers: list[Answer] = []
        self._progress(0, len(prompts), "requests")
        for reply in RequestParts(body, parse(PredictRequest, body), _ROWS_PER_PART, self._predict):
            for row, slot in enumerate(self._spool.add(reply)):
                logprobs = reply["logprobs"][row]
                text, greedy = (reply["generated"][row], False) if "generated" in reply else ("", reply["greedy"][row])
                answers.append(Answer(text, len(logprobs), bool(reply["hit_cap"][row]), sum(logprobs), greedy, slot))
            self._progress(len(answers), len(prompts), "requests")
        return answers
