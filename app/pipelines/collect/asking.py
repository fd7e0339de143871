"""Sends a batch to the model, and finds the row at fault when it is refused."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...api.reply import join_replies
from ...core.errors import Conflict, InvalidInput, TooLarge
from ...data.examples import BAD_ROW_ADVICE, Example
from ..context import Context
from .batches import request
from .settings import CollectSettings

Reply = dict[str, Any]


class RowRefused(InvalidInput):
    pass


@dataclass(frozen=True)
class Answered:
    batch: list[Example]
    replies: Sequence[Reply | None]  # one for each store
    refusal: str | None = None  # why its one row is skipped


def ask(
    batch: list[Example], *, asks: list[tuple[CollectSettings, bool]], context: Context, with_prompt_state: bool
) -> list[Answered]:
    """`asks` has each store's settings, and whether it keeps only generated answers."""
    try:
        replies = [
            None if only_generated and batch[0].kind != "generate" else _reply(batch, own, context, with_prompt_state)
            for own, only_generated in asks
        ]
        return [Answered(batch, replies)]
    except Conflict:
        raise
    except InvalidInput as error:
        if len(batch) > 1:
            alone = (ask([row], asks=asks, context=context, with_prompt_state=with_prompt_state) for row in batch)
            return [answered for each in alone for answered in each]
        if asks[0][0].skip_bad_rows:
            return [Answered(batch, [None] * len(asks), str(error))]
        raise RowRefused(f"{batch[0].where}: {error}. {BAD_ROW_ADVICE}") from None


def _reply(batch: list[Example], settings: CollectSettings, context: Context, with_prompt_state: bool) -> Reply:
    try:
        reply = context.predict(request(batch, settings, with_prompt_state))
    except TooLarge:
        if not (middle := len(batch) // 2):
            raise
        halves = batch[:middle], batch[middle:]
        return join_replies([_reply(half, settings, context, with_prompt_state) for half in halves])
    if settings.mode == "check" and any(reply["hit_cap"]):
        raise InvalidInput(f"the prompt and the answer have more than {settings.max_length} tokens, and are never cut")
    return reply
