"""Ids that hold a message's text. Vercel's AI SDK sends back only ids, and nothing is stored here.

A streamed message needs its id before its text is known, so an empty reasoning item follows it, whose id has the text.
The SDK would drop an empty message.
"""

import base64
import uuid
from contextlib import suppress

_WHOLE, _STREAMED, _TRAILER = "msg_text_", "msg_", "rs_text_"


def message_id(text: str | None) -> str:
    """None where the text is still to come."""
    unique = uuid.uuid4()
    return _STREAMED + unique.hex if text is None else _spelt(_WHOLE, unique.bytes, text)


def trailer_id(message: str, text: str) -> str | None:
    """None if the message's own id holds its text."""
    if message.startswith(_WHOLE):
        return None
    return _spelt(_TRAILER, bytes.fromhex(message.removeprefix(_STREAMED)), text)


def spelt_texts(ids: list[str]) -> dict[str, str]:
    """By the id of each message whose text these hold."""
    texts = {}
    for id in ids:
        for prefix in filter(id.startswith, (_WHOLE, _TRAILER)):
            with suppress(ValueError):
                content = base64.urlsafe_b64decode(id.removeprefix(prefix))
                texts[id if prefix == _WHOLE else _STREAMED + content[:16].hex()] = content[16:].decode()
    return texts


def _spelt(prefix: str, unique: bytes, text: str) -> str:
    return prefix + base64.urlsafe_b64encode(unique + text.encode()).decode()
