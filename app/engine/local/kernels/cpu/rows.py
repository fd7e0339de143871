"""Phases that work on one row at a time."""

from .compiler import kernel
from .simd import LANES, Pointer, at, load, splat, sqrt, store, total
from .team import Member, claim_rows
from .tiles import TILE, row_of


@kernel
def copy_row(target: Pointer, target_step: int, source: Pointer, source_step: int, width: int) -> None:
    """A step is TILE for a tiled row and LANES for a plain one."""
    for segment in range(width // LANES):
        store(at(target, segment * target_step), load(at(source, segment * source_step)))


@kernel
def normalise_row(
    target: Pointer, target_step: int, source: Pointer, weight: Pointer, width: int, epsilon: float
) -> None:
    """RMS norm of a tiled row."""
    squares = splat(0)
    for segment in range(width // LANES):
        value = load(at(source, segment * TILE))
        squares = squares + value * value
    scale = splat(1) / sqrt(total(squares) / splat(width) + splat(epsilon))
    for segment in range(width // LANES):
        value = load(at(source, segment * TILE)) * scale * load(at(weight, segment * LANES))
        store(at(target, segment * target_step), value)


@kernel
def normalise(
    member: Member, target: Pointer, source: Pointer, weight: Pointer, rows: int, width: int, epsilon: float
) -> None:
    for row in claim_rows(member, rows):
        normalise_row(row_of(target, width, row), TILE, row_of(source, width, row), weight, width, epsilon)


@kernel
def tile_rows(member: Member, target: Pointer, source: Pointer, rows: int, width: int) -> None:
    for row in claim_rows(member, rows):
        copy_row(row_of(target, width, row), TILE, at(source, row * width), LANES, width)
