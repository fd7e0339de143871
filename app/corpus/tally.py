"""Follows documents across batches, and cuts them into windows."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from .encoder import Tokens
from .windows import Window, Windowing


@dataclass(frozen=True)
class Tally:
    """All that must be known of earlier batches to go on with the next."""

    documents: int = 0
    tokens: int = 0
    windows: int = 0
    open_ids: list[int] = field(default_factory=list)
    """Of a document that has not ended, from the start of its next window."""
    is_first_window: bool = True
    """That next window is its document's first."""


def cut_windows(windowing: Windowing, before: Tally, tokens: Tokens) -> tuple[Iterator[Window], Tally]:
    """The windows that this batch completes. Those of an unfinished document stop short of what could be its last."""
    ids = np.concatenate((np.array(before.open_ids, tokens.ids.dtype), tokens.ids))
    edges = np.concatenate(([0], tokens.document_ends + len(before.open_ids), [len(ids)]))
    counts = windowing.count(np.diff(edges))
    counts[-1] -= 1

    def windows() -> Iterator[Window]:
        for document, count in enumerate(counts.tolist()):
            whole = ids[edges[document] : edges[document + 1]]
            for start in range(0, count * windowing.stride, windowing.stride):
                is_first = start == 0 and (document > 0 or before.is_first_window)
                yield Window(whole[start : start + windowing.max_length], is_first)

    return windows(), Tally(
        documents=before.documents + len(tokens.document_ends),
        tokens=before.tokens + len(tokens.ids),
        windows=before.windows + int(counts.sum()),
        open_ids=ids[edges[-2] + counts[-1] * windowing.stride :].tolist(),
        is_first_window=bool(counts[-1] == 0 and (len(counts) > 1 or before.is_first_window)),
    )
