"""Deals a step's queries into tiles, so that rows with a common prefix read its keys and values together.

The queries of one key head are numbered token * (query heads for each key head) + head.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...step import blocks_for
from ..batch import Indices, PackedBatch
from .tiles import ROWS

_PARTS_PER_THREAD = 4  # fewer leave threads idle at the end of the phase
_LEAST_SHARED = 0.25  # of a row's blocks; less saves little, and puts more between a prefetch and its use


class Piece(NamedTuple):
    """Consecutive queries of one sequence."""

    first_query: int
    height: int
    place: int  # its first row in the tile
    table_start: int
    blocks: int  # up to its last token


class Run(NamedTuple):
    """The pieces in one tile."""

    first_piece: int
    end_piece: int
    height: int
    shared_blocks: int  # the leading ones, which all its pieces read
    earliest: int  # the lowest position of its tokens


class Plan(NamedTuple):
    rows: Indices  # the tokens that attend, as rows of the batch
    runs: NDArray[np.void]  # records with the fields of Run
    pieces: NDArray[np.void]  # and of Piece
    head_by_head: bool  # all runs of a key head before the next head's, or else all heads of a run together
    positions: Indices
    table: Indices


_RUN, _PIECE = (np.dtype([(name, np.int64) for name in fields]) for fields in (Run._fields, Piece._fields))


def plan_attention(batch: PackedBatch, rows: Indices, sharing: int, threads: int) -> Plan:
    """`rows` are in order, and `sharing` query heads read each key head."""
    starts, positions, table = batch.table_starts[rows].tolist(), batch.positions[rows].tolist(), batch.table.tolist()
    firsts = [row for row, start in enumerate(starts) if not row or start != starts[row - 1]]
    sequences = [
        (table[starts[first] : starts[first] + blocks_for(positions[end - 1] + 1)], first, end)
        for first, end in pairwise([*firsts, len(rows)])
    ]
    runs: list[Run] = []
    pieces: list[Piece] = []
    shared: list[int] = []
    for blocks, first, end in sorted(sequences):  # which puts equal prefixes side by side
        for query in range(first * sharing, end * sharing, ROWS):
            height = min(ROWS, end * sharing - query)
            earliest, count = positions[query // sharing], blocks_for(positions[(query + height - 1) // sharing] + 1)
            if (
                runs
                and runs[-1].height + height <= ROWS
                and (common := _worth_sharing(runs[-1], shared, blocks[:count]))
            ):
                run = runs.pop()
            else:
                run, common, shared = Run(len(pieces), len(pieces), 0, count, earliest), count, blocks
            pieces.append(Piece(query, height, run.height, starts[first], count))
            runs.append(Run(run.first_piece, len(pieces), run.height + height, common, min(earliest, run.earliest)))

    # Where runs read the same blocks, one head's keys and values stay in the cache from each to the next.
    rereads = sum(run.shared_blocks for run in runs) > 2 * len(set(table))
    head_by_head = rereads or len(runs) < _PARTS_PER_THREAD * threads
    return Plan(rows, np.array(runs, _RUN), np.array(pieces, _PIECE), head_by_head, batch.positions, batch.table)


def _worth_sharing(run: Run, shared: list[int], blocks: list[int]) -> int:
    """How many blocks the run would share with one more piece; 0 if that saves too little."""
    most, pieces = min(run.shared_blocks, len(blocks)), run.end_piece - run.first_piece
    common = next((index for index in range(most) if shared[index] != blocks[index]), most)
    pays = common >= _LEAST_SHARED * len(blocks) and common * pieces >= run.shared_blocks * (pieces - 1)
    return common if pays else 0
