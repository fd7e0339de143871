"""The sampling options, each declared once. Request bodies, job settings and the engines all derive from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


def _about(description: str, **bounds: float) -> dict[str, Any]:
    return {"description": description, **bounds}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Every default is off. They act from the first line to the last."""

    logit_bias: Mapping[int, float] = field(
        default_factory=dict, metadata=_about("From token id to a number between -100 and 100, added to its logit.")
    )
    repetition_penalty: float = field(
        default=1.0, metadata=_about("Scales down each token of the prompt and the answer so far. 1 is off.", gt=0)
    )
    frequency_penalty: float = field(
        default=0.0, metadata=_about("Taken off a token's logit for each time it is in the answer.", ge=-2, le=2)
    )
    presence_penalty: float = field(
        default=0.0, metadata=_about("Taken off the logit of each token that is in the answer.", ge=-2, le=2)
    )
    min_tokens: int = field(default=0, metadata=_about("No end token or stop string counts among so many.", ge=0))
    temperature: float = field(default=0.0, metadata=_about("0, the default, is greedy.", ge=0))
    top_k: int = field(default=0, metadata=_about("Keeps so many of the likeliest tokens. 0 and -1 are off.", ge=-1))
    top_p: float = field(
        default=1.0, metadata=_about("Keeps the likeliest tokens, up to this probability. 1 is off.", gt=0, le=1)
    )
    min_p: float = field(
        default=0.0, metadata=_about("Keeps tokens at least this share as likely as the best. 0 is off.", ge=0, le=1)
    )
    typical_p: float = field(
        default=1.0, metadata=_about("Keeps the most typical tokens, up to this probability. 1 is off.", gt=0, le=1)
    )
    stop: tuple[str, ...] = field(default=(), metadata=_about("Strings that end an answer and are left out of it."))
