"""A chat log's row: the turns before the question, the question, and the answer if the log has it."""

from dataclasses import dataclass
from typing import Any

from ..api.messages import Message
from ..core.errors import InvalidInput
from ..core.strict import parse
from .tables import column_key, nested

Turn = dict[str, Any]
"""As a chat template takes it."""

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "ai": "assistant"}
_FIELDS = {*Message.model_fields, "reasoning"}


@dataclass(frozen=True)
class Conversation:
    history: list[Turn]
    question: str
    answer: str | None


def holds_turns(value: Any) -> bool:
    turns = nested(value)
    first = turns[0] if isinstance(turns, list) and turns else None
    return isinstance(first, dict) and bool({"role", "from"} & {column_key(str(key)) for key in first})


def read_conversation(value: Any) -> Conversation:
    if not holds_turns(value):
        raise InvalidInput(f"the messages must be a list of turns with role and content, not {value!r:.80}")
    turns = [_turn(number, turn) for number, turn in enumerate(nested(value), 1)]
    answer = turns.pop() if turns[-1]["role"] == "assistant" else None
    if answer and (other := answer.keys() & {"tool_calls", "reasoning_content"}):
        raise InvalidInput(f"the last turn has {min(other)}, and an answer is text alone: put it in the content")
    if not turns or turns[-1]["role"] != "user":
        raise InvalidInput("the messages must end in a user's turn, or in the assistant's answer to one")
    return Conversation(turns[:-1], turns[-1]["content"], answer["content"] if answer else None)


def _turn(number: int, turn: Any) -> Turn:
    """A log's own fields, such as a time, are no part of the prompt."""
    if not isinstance(turn, dict):
        raise InvalidInput(f"turn {number} of the messages must be an object, not {turn!r:.80}")
    fields = {_SHAREGPT_KEYS.get(key := column_key(str(name)), key): value for name, value in turn.items()}
    role = str(fields.get("role") or "").strip().casefold()
    known = {name: value for name, value in fields.items() if name in _FIELDS} | {"role": _ROLES.get(role, role)}
    try:
        return parse(Message, known).for_template()
    except InvalidInput as error:
        raise InvalidInput(f"turn {number} of the messages: {error}") from None
