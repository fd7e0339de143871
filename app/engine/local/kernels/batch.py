"""A step's chunks laid end to end, with no padding."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from ..scheduling.blocks import BLOCK_TOKENS, blocks_for
from ..step import Step

Indices = NDArray[np.int64]


@dataclass
class PackedBatch:
    # One entry per token.
    tokens: Indices
    positions: Indices
    table_starts: Indices  # where the token's sequence begins in `table`
    slots: Indices  # block * BLOCK_TOKENS + offset
    # One entry per chunk.
    first_rows: Indices
    counts: Indices
    # The blocks of every sequence, end to end.
    table: Indices
    # The tokens whose output is used.
    state_rows: Indices
    logit_rows: Indices

    @classmethod
    def of(cls, step: Step) -> "PackedBatch":
        chunks = step.chunks
        tables = [chunk.sequence.blocks[: blocks_for(chunk.end)] for chunk in chunks]
        starts, counts, table_sizes = np.array(
            [(chunk.start, chunk.end - chunk.start, len(table)) for chunk, table in zip(chunks, tables, strict=True)]
        ).T
        first_rows = counts.cumsum() - counts
        shifts = (first_rows - starts).tolist()
        positions = np.arange(counts.sum()) - np.repeat(shifts, counts)
        table = np.fromiter(chain.from_iterable(tables), np.int64)
        table_starts = np.repeat(table_sizes.cumsum() - table_sizes, counts)
        shifted = list(zip(chunks, shifts, strict=True))
        return cls(
            tokens=np.fromiter(chain.from_iterable(c.sequence.tokens(c.start, c.end) for c in chunks), np.int64),
            positions=positions,
            table_starts=table_starts,
            slots=table[table_starts + positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS,
            first_rows=first_rows,
            counts=np.ascontiguousarray(counts),
            table=table,
            state_rows=np.array([p + shift for chunk, shift in shifted for p in chunk.state_positions], np.int64),
            logit_rows=np.array([p + shift for chunk, shift in shifted for p in chunk.logit_positions], np.int64),
        )
