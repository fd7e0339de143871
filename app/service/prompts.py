"""From an input as the user wrote it to the token ids that the model reads."""

from typing import Any

from ..errors import InvalidInput, one_line
from ..model.text import TextCodec
from ..schemas import Message, Parameters


def encode_input(codec: TextCodec, item: Any, parameters: Parameters, context: int, field: str) -> list[int]:
    """Past twice the context, the ids may stop short of the text's end."""
    if isinstance(item, list) and not isinstance(item[0], Message):
        ids = item
    else:
        text, templated = _render(codec, item, parameters, field)
        from_end = parameters.mode == "generate" and parameters.truncate is not None
        ids = codec.encode_enough(text, not templated, context, from_end)
    if not ids:
        raise InvalidInput(f"{field}: the text has no tokens")
    codec.check(ids, field)
    return ids


def encode_answer(
    codec: TextCodec, prompt: list[int], answer: str | list[int], chat: bool, context: int, field: str
) -> list[int]:
    """The tokens that generating this answer would have left, the end token included."""
    if isinstance(answer, str):
        # Alone, some tokenizers would open the answer with a space that the model never wrote.
        behind = codec.decode_known(prompt[-1:])
        lead, joined = codec.encode(behind, False), codec.encode_enough(behind + answer, False, context)
        ids = joined[len(lead) :] if joined[: len(lead)] == lead else codec.encode_enough(answer, False, context)
        end = codec.turn_end if chat else codec.text_end
        answer = ids if end is None else [*ids, end]
    codec.check(answer, field)
    return answer


def is_chat(codec: TextCodec, item: Any, parameters: Parameters) -> bool:
    """Whether an answer to this input is a turn of a conversation."""
    return codec.has_template and (parameters.chat or isinstance(item[0], Message))


def _render(codec: TextCodec, item: str | list[Message], parameters: Parameters, field: str) -> tuple[str, bool]:
    answering = parameters.mode == "generate" or parameters.answers is not None
    if isinstance(item, str):
        unset = "chat" not in parameters.model_fields_set
        if not answering or not parameters.chat or (unset and not codec.has_template):
            return item, False
        if unset and codec.is_templated(item):
            return item, True
        if not codec.has_template:
            raise InvalidInput("parameters.chat: this model has no chat template; leave chat unset or false")
        item = [Message(role="user", content=item)]
    if not codec.has_template:
        raise InvalidInput(f"{field}: this model has no chat template; send a string or token ids")
    options = {} if parameters.enable_thinking is None else {"enable_thinking": parameters.enable_thinking}
    try:
        return codec.render([message.model_dump(exclude_none=True) for message in item], answering, **options), True
    except Exception as error:  # a template is the model's own program, and may raise anything
        raise InvalidInput(f"{field}: the chat template refused these messages: {one_line(error)}") from None
