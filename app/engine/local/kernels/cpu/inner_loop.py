"""The vector units' inner loop, behind every product and attention: a tile times two strips."""

from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from .compiler import Definition, call, kernel
from .simd import (
    BFLOAT16_INSTRUCTIONS,
    FIRST_LEVEL,
    FLOATS,
    LANES,
    WORDS,
    BFloat,
    Pointer,
    broadcast,
    fetch,
    half_of_pairs,
    multiply_add,
    read,
    read_bfloat16,
    write,
)
from .tiles import ROWS, SCALE_BYTES, TILE, WIDE

_BOTH_STRIPS_UP_TO = ROWS if WIDE else 2  # rows; for more, the registers hold one strip's sums at a time
_INDEX, _WORD = ir.IntType(64), ir.IntType(32)
_BYTE_PAIRS, _SHORT_PAIRS = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (8, 16))

_Sums = list[list[ir.Value]]  # a variable for each row and strip


class Walk(NamedTuple):
    """How the loop goes through a strip, in elements."""

    segments: int
    stride: int  # segment i lies i * stride on, or table[i] * stride
    ahead: int  # while it is read, the memory ahead + i * drift further on is fetched
    drift: int


@kernel
def multiply(
    out: Pointer, adds: bool, left: Pointer, rows: int, first: Pointer, second: Pointer, table: object, walk: Walk
) -> None:
    """`rows` of a tile times two strips, into two float32 tiles at `out`, or on from the sums there if it `adds`.

    `table` is a pointer, or None.
    """
    _multiply(out, adds, left, rows, first, second, table, walk)


_BFLOAT_PAIRS = ir.VectorType(BFloat(), 2 * LANES)


class _Loop:
    """Writes the loop out for a fixed number of rows, so that every sum stays in a register."""

    def __init__(
        self, builder: ir.IRBuilder, kinds: tuple[types.Type, types.Type], table: ir.Value | None, walk: Walk
    ) -> None:
        self._builder, self._table, self._walk = builder, table, walk
        self._left_paired, self._right_paired = (kind == types.uint16 for kind in kinds)
        self._integers = kinds[1] == types.int8

    def emit(self, out: ir.Value, adds: ir.Value, left: ir.Value, rows: int, strips: list[ir.Value]) -> None:
        builder, walk = self._builder, self._walk
        places = [[self._at(out, strip * TILE + row * LANES) for strip in range(len(strips))] for row in range(rows)]
        sums = [
            [self._variable(builder.select(adds, read(builder, p, FLOATS), FLOATS(0.0))) for p in r] for r in places
        ]
        with cgutils.for_range(builder, walk.segments) as segment:
            index = segment.index
            block = index if self._table is None else builder.load(builder.gep(self._table, [index]))
            starts = [builder.gep(strip, [builder.mul(block, walk.stride)]) for strip in strips]
            lead = builder.add(walk.ahead, builder.mul(index, walk.drift))
            if self._integers:
                self._integer_segment(sums, self._nth(left, index, 2 * TILE), starts, lead)
            else:
                self._float_segment(sums, self._nth(left, index, TILE), starts, lead)
        for row_places, row_sums in zip(places, sums, strict=True):
            for place, cell in zip(row_places, row_sums, strict=True):
                write(builder, place, builder.load(cell))

    def _float_segment(self, sums: _Sums, tile: ir.Value, starts: list[ir.Value], lead: ir.Value) -> None:
        """A step reads a cache line of each strip."""
        inputs = 2 if self._right_paired else 1
        with cgutils.for_range(self._builder, _INDEX(LANES // inputs)) as step:
            rights = [self._nth(start, step.index, inputs * LANES) for start in starts]
            for right in rights:
                fetch(self._builder, self._builder.gep(right, [lead]))
                if WIDE and self._table is None:
                    fetch(self._builder, self._builder.gep(right, [self._walk.stride]), FIRST_LEVEL)
            if WIDE and len(sums) == ROWS and not self._left_paired:  # the next tile's lines are all needed at once
                coming = self._nth(self._at(tile, TILE), step.index, ROWS * inputs)
                for part in range(inputs):
                    fetch(self._builder, self._at(coming, part * ROWS), FIRST_LEVEL)
            self._float_step(sums, self._nth(tile, step.index, inputs), rights)

    def _float_step(self, sums: _Sums, left: ir.Value, rights: list[ir.Value]) -> None:
        builder = self._builder
        dot = self._left_paired and self._right_paired and BFLOAT16_INSTRUCTIONS
        # AVX-512 can broadcast from memory within a multiply-add. That saves an instruction and costs a load, so
        # every other row does it, through an address for each strip that LLVM cannot see to be the same.
        lefts = [self._opaque(left) if WIDE and not self._left_paired else left for _ in rights]
        for half in range(2 if self._right_paired and not dot else 1):
            factors = [read(builder, right, WORDS) if dot else self._column(right, half) for right in rights]
            for row, row_sums in enumerate(sums):
                for cell, factor, own in zip(row_sums, factors, lefts, strict=True):
                    value = self._word(own if row % 2 else lefts[0], row * LANES + (0 if self._left_paired else half))
                    if dot:
                        pairs = [builder.bitcast(words, _BFLOAT_PAIRS) for words in (value, factor)]
                        added = call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, builder.load(cell), *pairs)
                    else:
                        value = self._floats(value, self._left_paired, half)
                        added = multiply_add(builder, value, factor, builder.load(cell))
                    builder.store(added, cell)

    def _column(self, right: ir.Value, half: int) -> ir.Value:
        if self._right_paired and not WIDE and not half:
            # AVX2 has no registers to keep the pairs in. Read one element early, the first halves are the top ones.
            right, half = self._at(right, -1), 1
        return self._floats(read(self._builder, right, WORDS), self._right_paired, half)

    def _floats(self, words: ir.Value, paired: bool, half: int) -> ir.Value:
        return half_of_pairs(self._builder, words, half) if paired else self._builder.bitcast(words, FLOATS)

    def _integer_segment(self, sums: _Sums, tile: ir.Value, starts: list[ir.Value], lead: ir.Value) -> None:
        """Exact sums in int32, which 32 products cannot overflow, and then each column's scale."""
        builder = self._builder
        exact = [[self._variable(WORDS(0)) for _ in starts] for _ in sums]
        with cgutils.for_range(builder, _INDEX(LANES)) as step:
            rights = [self._nth(self._at(start, SCALE_BYTES), step.index, 2 * LANES) for start in starts]
            for right in rights:
                fetch(self._builder, builder.gep(right, [lead]))
            columns = [builder.sext(read(builder, right, _BYTE_PAIRS), _SHORT_PAIRS) for right in rights]
            left = self._nth(tile, step.index, 2)
            for row, cells in enumerate(exact):
                pair = builder.bitcast(self._word(left, row * 2 * LANES), _SHORT_PAIRS)
                for cell, column in zip(cells, columns, strict=True):
                    builder.store(builder.add(builder.load(cell), self._pair_products(pair, column)), cell)
        scales = [read_bfloat16(builder, start) for start in starts]
        for row_sums, cells in zip(sums, exact, strict=True):
            for total, cell, scale in zip(row_sums, cells, scales, strict=True):
                part = builder.sitofp(builder.load(cell), FLOATS)
                builder.store(multiply_add(builder, part, scale, builder.load(total)), total)

    def _pair_products(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """In each lane, the sum of two products. With VNNI, LLVM makes one instruction of this and the addition."""
        builder = self._builder
        if WIDE:
            return call(builder, "llvm.x86.avx512.pmaddw.d.512", WORDS, left, right)
        halves = []
        for start in (0, LANES):
            sides = [builder.shuffle_vector(v, v, WORDS(list(range(start, start + LANES)))) for v in (left, right)]
            halves.append(call(builder, "llvm.x86.avx2.pmadd.wd", ir.VectorType(_WORD, LANES // 2), *sides))
        return builder.shuffle_vector(*halves, WORDS(list(range(LANES))))

    def _word(self, address: ir.Value, elements: int) -> ir.Value:
        """A float32, or two 16-bit values, in every lane."""
        return broadcast(self._builder, read(self._builder, self._at(address, elements), _WORD))

    def _opaque(self, address: ir.Value) -> ir.Value:
        return self._builder.asm(ir.FunctionType(address.type, [address.type]), "", "=r,0", [address], side_effect=True)

    def _variable(self, value: ir.Value) -> ir.Value:
        return cgutils.alloca_once_value(self._builder, value)

    def _at(self, address: ir.Value, elements: int) -> ir.Value:
        return self._builder.gep(address, [_INDEX(elements)])

    def _nth(self, address: ir.Value, index: ir.Value, size: int) -> ir.Value:
        return self._builder.gep(address, [self._builder.mul(index, _INDEX(size))])


@intrinsic
def _multiply(
    _: object,
    out: types.CPointer,
    adds: types.Boolean,
    left: types.CPointer,
    rows: types.Integer,
    first: types.CPointer,
    second: types.CPointer,
    table: types.Type,
    walk: types.NamedUniTuple,
) -> Definition:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> None:
        target, goes_on, tile, count, *strips, blocks, steps = values
        walked = Walk(*cgutils.unpack_tuple(builder, steps))
        loop = _Loop(builder, (left.dtype, first.dtype), None if table == types.none else blocks, walked)
        end = builder.append_basic_block("end")
        switch = builder.switch(count, end)
        for size in range(1, ROWS + 1):
            case = builder.append_basic_block(f"rows{size}")
            switch.add_case(size, case)
            builder.position_at_end(case)
            for start, group in enumerate([strips] if size <= _BOTH_STRIPS_UP_TO else [strips[:1], strips[1:]]):
                loop.emit(builder.gep(target, [_INDEX(start * TILE)]), goes_on, tile, size, group)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(out, adds, left, types.int64, first, second, table, walk), emit
