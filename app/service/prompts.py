"""From an input as the user wrote it to the token ids that the model reads."""

from itertools import accumulate, takewhile
from operator import eq
from typing import Any, NamedTuple

from ..api.messages import Message, TextPart
from ..api.request import Parameters
from ..core.errors import InvalidInput, one_line
from ..model.text import TextCodec

_NO_TOOLS = "not supported by this model, whose tokenizer declares no response_template with tool_calls"


class Spelling(NamedTuple):
    """A supplied answer, as the tokens that generating it would have left."""

    tokens: list[int]
    text_tokens: int | None = None  # where a stop string ends it: those wholly inside its text
    written: str = ""  # the text that they spell, less an end token


class PromptEncoder:
    """For the inputs of one request. `warnings` tells of what may not be as the caller meant it."""

    def __init__(self, codec: TextCodec, parameters: Parameters, context: int) -> None:
        self.warnings: set[str] = set()
        self._codec = codec
        self._parameters = parameters
        self._context = context
        self._answering = parameters.generates or parameters.answers is not None
        # Whether a string is a user's turn, unless it has been through the template already.
        self._takes_turns = self._answering and (codec.has_template if parameters.chat is None else parameters.chat)
        self._variables = self._template_variables()

    def encode(self, item: Any, field: str) -> list[int]:
        """Past twice the context, the ids may stop short of the text's end."""
        codec, parameters = self._codec, self._parameters
        truncate = parameters.truncate if parameters.generates else None
        if isinstance(item, dict):
            cause = "an object of fields needs a verifier, whose recipe makes a prompt of them; a message needs a role"
            raise InvalidInput(cause, field)
        conversation = self._conversation(item, field)
        if conversation or isinstance(item, str):
            text = self._render(conversation, field) if conversation else item
            ids = codec.encode_enough(text, self._gets_special_tokens(item), self._context, field, bool(truncate))
        else:
            text, ids = "", item
        if not ids:
            raise InvalidInput("the text has no tokens", field)
        codec.check(ids, field)
        if not truncate or len(ids) <= truncate:
            return ids
        begin = codec.tokenizer.bos_token
        if begin and (ids[0] == codec.tokenizer.bos_token_id or text.startswith(begin)) and codec.needs_begin_token:
            return [codec.tokenizer.bos_token_id, *ids[len(ids) - truncate + 1 :]]
        return ids[-truncate:]

    def cut(self, item: Any, tokens: list[int], limit: int) -> list[int]:
        """The first tokens of an input to embed. As in transformers, what the tokenizer appended stays."""
        appended = not self._answering and self._gets_special_tokens(item)
        closing = self._codec.closing[-limit:] if appended else []
        return tokens[: limit - len(closing)] + closing

    def spellings(
        self, item: Any, prompt: list[int], answer: str | list[int], stops: list[str], trimmed: bool, field: str
    ) -> list[Spelling]:
        """The ways in which generating this answer may have gone, each with its end.

        A text does not show whether an end token or a stop string closed it, nor if `trimmed` a space that opened it.
        """
        codec = self._codec
        if not isinstance(answer, str):
            codec.check(answer, field)
            return [Spelling(answer)]
        in_chat = codec.has_template and (self._parameters.chat is not False or isinstance(item[0], Message))
        end = codec.turn_end if in_chat else codec.text_end
        behind = codec.decode_known(prompt[-1:])
        lost_space = trimmed and answer[:1].strip() and behind[-1:].strip()
        found = []
        for text in (answer, f" {answer}") if lost_space else (answer,):
            written = next((stop for stop in stops if text.endswith(stop)), "")
            text = text.removesuffix(written)
            bare = self._continuation(behind, text, field)
            found += [] if written else [Spelling(bare + ([] if end is None else [end]), written=text)]
            for stop in [written] if written else dict.fromkeys(stops):
                stopped = self._continuation(behind, text + stop, field)
                shared = sum(1 for _ in takewhile(bool, map(eq, bare, stopped)))
                found.append(Spelling(stopped, shared, text + stop))
        for each in found:
            codec.check(each.tokens, field)
        return found

    def token_ends(self, prompt: list[int], spelling: Spelling, answer: str) -> list[int]:
        """The character of the answer at which each token ends. One that ends inside a character has its end."""
        codec, written = self._codec, spelling.written
        added = int(written.startswith(" ") and not answer.startswith(" "))
        behind = codec.decode_known(prompt[-1:])
        lead = codec.encode(behind, False)
        ids, ends = codec.encode_with_ends(behind + written)
        if ids[: len(lead)] == lead:
            ends, added = ends[len(lead) :], added + len(behind)
        else:
            ends = codec.encode_with_ends(written)[1]
        inside = [min(max(end - added, 0), len(answer)) for end in accumulate(ends, max)]
        return [*inside[:-1], *[len(answer)] * (len(spelling.tokens) - len(inside[:-1]))]

    def _continuation(self, behind: str, text: str, field: str) -> list[int]:
        """Alone, some tokenizers would open the text with a space that the model never wrote."""
        codec = self._codec
        lead, ids = codec.encode(behind, False), codec.encode_enough(behind + text, False, self._context, field)
        return ids[len(lead) :] if ids[: len(lead)] == lead else codec.encode_enough(text, False, self._context, field)

    def _gets_special_tokens(self, item: Any) -> bool:
        """Only a raw string does: a template writes its own."""
        return isinstance(item, str) and self._parameters.add_special_tokens and not self._takes_turns

    def _conversation(self, item: Any, field: str) -> list[Message] | None:
        codec, parameters = self._codec, self._parameters
        conversation = None
        if isinstance(item[0], Message):
            conversation = item
            if not codec.has_template:
                raise InvalidInput("this model has no chat template; send a string or token ids", field)
        elif parameters.continue_final_message:
            raise InvalidInput(f"needs a conversation, and {field} is none", "parameters.continue_final_message")
        elif isinstance(item, str) and self._takes_turns:
            if not codec.has_template:
                raise InvalidInput("this model has no chat template; leave chat unset or false", "parameters.chat")
            if parameters.chat or not codec.is_templated(item):
                conversation = [Message.model_construct(role="user", content=[TextPart.model_construct(text=item)])]
        elif isinstance(item, str) and parameters.chat:
            self.warnings.add("With no answers, embed reads a string as it is, whatever chat says; send messages.")
        if parameters.tools and not conversation:
            raise InvalidInput(f"need the chat template, which {field} does not go through", "parameters.tools")
        return conversation

    def _render(self, conversation: list[Message], field: str) -> str:
        parameters = self._parameters
        opens_turn = parameters.add_generation_prompt
        if opens_turn is None:
            opens_turn = self._answering and not parameters.continue_final_message
            unsaid = "continue_final_message" not in parameters.model_fields_set
            if opens_turn and unsaid and conversation[-1].role == "assistant":
                self.warnings.add(
                    "The last message is the assistant's, and the answer opens a new turn after it; "
                    "set continue_final_message to go on from its text."
                )
        responses = self._codec.responses
        for index, message in enumerate(() if responses.calls_tools else conversation):
            if message.tool_calls:  # a template that knows no tools would drop them without a word
                raise InvalidInput(_NO_TOOLS, f"{field}[{index}].tool_calls")
        messages = [message.for_template(responses.reasoning_names) for message in conversation]
        if parameters.generates and not parameters.truncate:  # rendering copies the text several times
            self._codec.check_length(sum(len(message["content"]) for message in messages), self._context, field)
        try:
            return self._codec.render(messages, opens_turn, **self._variables)
        except Exception as error:  # a template is the model's own program, and may raise anything
            raise InvalidInput(f"the chat template refused these messages: {one_line(error):.300}", field) from None

    def _template_variables(self) -> dict[str, Any]:
        codec, parameters = self._codec, self._parameters
        variables = dict(parameters.chat_template_kwargs)
        if reserved := sorted(variables.keys() & codec.reserved_names):
            raise InvalidInput(
                "not a variable that a request may set", f"parameters.chat_template_kwargs.{reserved[0]}"
            )
        if unread := [name for name in variables if name != "enable_thinking" and not codec.template_reads(name)]:
            self.warnings.add(f"This model's chat template does not read {', '.join(unread):.200}.")
        if parameters.enable_thinking is not None:
            variables["enable_thinking"] = parameters.enable_thinking
        if parameters.tools:
            if not codec.responses.calls_tools:
                raise InvalidInput(_NO_TOOLS, "parameters.tools")
            if parameters.answer_schema is None and any(tool.function.strict for tool in parameters.tools):
                cause = "strict is enforced on /v1/chat/completions and /v1/responses; /predict gives the text unparsed"
                raise InvalidInput(cause, "parameters.tools")
            variables["tools"] = [tool.model_dump(exclude_none=True) for tool in parameters.tools]
        return variables | {"continue_final_message": parameters.continue_final_message}
