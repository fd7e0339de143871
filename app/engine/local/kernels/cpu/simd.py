"""Sixteen float32 lanes as one value, and pointers to load them from. bfloat16 is held as uint16.

An intrinsic's parameters are the types of its arguments, after one that numba fills in.
"""

import math
import operator
from collections.abc import Callable
from typing import Protocol

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model

from .compiler import FEATURES, Definition, Emitter, call

LANES = 16
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
BFLOAT16_INSTRUCTIONS = "+avx512bf16" in FEATURES
FIRST_LEVEL, SECOND_LEVEL = 3, 2  # of the caches, as LLVM's prefetch numbers them
_ROUNDER = 1.5 * 2**23  # adding this to a float32 leaves the nearest integer in its low bits

_Combine = Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]


class Pointer(Protocol):
    """The address of an array's element, inside a kernel. Nothing checks its bounds."""

    def __getitem__(self, index: int) -> int: ...
    def __setitem__(self, index: int, value: int) -> None: ...


class Lanes(Protocol):
    """Sixteen float32 values, inside a kernel: one register with AVX-512, and two with AVX2."""

    def __add__(self, other: "Lanes") -> "Lanes": ...
    def __sub__(self, other: "Lanes") -> "Lanes": ...
    def __mul__(self, other: "Lanes") -> "Lanes": ...
    def __truediv__(self, other: "Lanes") -> "Lanes": ...


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


class BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_lanes = _LanesType()
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def emitting(write: Callable[..., ir.Value | None]) -> Emitter:
    """For instructions that depend only on a builder and the arguments' values."""
    return lambda context, builder, signature, values: write(builder, *values)


def broadcast(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, WORDS(0))


def read(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=2)


def write(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=2)


def read_bfloat16(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.bitcast(builder.shl(builder.zext(read(builder, address, _HALVES), WORDS), WORDS(16)), FLOATS)


def half_of_pairs(builder: ir.IRBuilder, words: ir.Value, half: int) -> ir.Value:
    """A bfloat16 is the top half of a float32, so widening one is exact and costs one instruction."""
    return builder.bitcast(builder.and_(words, WORDS(-(2**16))) if half else builder.shl(words, WORDS(16)), FLOATS)


def fetch(builder: ir.IRBuilder, address: ir.Value, cache: int = SECOND_LEVEL) -> None:
    word, for_reading, data = ir.IntType(32), 0, 1
    address = builder.bitcast(address, ir.IntType(8).as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), address, word(for_reading), word(cache), word(data))


def multiply_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    return call(builder, "llvm.fmuladd.v16f32", FLOATS, left, right, addend)


def _rounded(builder: ir.IRBuilder, value: ir.Value, element: types.Type) -> ir.Value:
    """Lanes as the elements of an array: float32 as it is, bfloat16 and int16 to the nearest, ties to even."""
    if element == types.float32:
        return value
    if element == types.int16:
        return builder.trunc(builder.bitcast(builder.fadd(value, FLOATS(_ROUNDER)), WORDS), _HALVES)
    if BFLOAT16_INSTRUCTIONS:
        halves = call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(BFloat(), LANES), value)
        return builder.bitcast(halves, _HALVES)
    bits = builder.bitcast(value, WORDS)
    odd = builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1))
    return builder.trunc(builder.lshr(builder.add(bits, builder.add(odd, WORDS(0x7FFF))), WORDS(16)), _HALVES)


@intrinsic
def pointer(_: object, array: types.Array) -> Definition:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> ir.Value:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def at(_: object, address: types.CPointer, elements: types.Integer) -> Definition:
    return address(address, types.int64), emitting(lambda builder, start, offset: builder.gep(start, [offset]))


def _cast(element: types.Type) -> Callable[[Pointer], Pointer]:
    @intrinsic
    def apply(_: object, address: types.CPointer) -> Definition:
        kind = ir.IntType(element.bitwidth).as_pointer()
        return types.CPointer(element)(address), emitting(lambda builder, place: builder.bitcast(place, kind))

    return apply


as_bytes, as_bfloat16 = _cast(types.uint8), _cast(types.uint16)


@intrinsic
def prefetch(_: object, address: types.CPointer) -> Definition:
    return types.void(address), emitting(fetch)


@intrinsic
def item_bytes(_: object, address: types.CPointer) -> Definition:
    """A constant, so a branch on it costs nothing."""
    return types.int64(address), lambda *_: ir.IntType(64)(address.dtype.bitwidth // 8)


@intrinsic
def load(_: object, address: types.CPointer) -> Definition:
    if address.dtype == types.float32:
        return _lanes(address), emitting(lambda builder, place: read(builder, place, FLOATS))
    if address.dtype == types.int8:
        small = ir.VectorType(ir.IntType(8), LANES)
        return _lanes(address), emitting(lambda builder, place: builder.sitofp(read(builder, place, small), FLOATS))
    return _lanes(address), emitting(read_bfloat16)


@intrinsic
def store(_: object, address: types.CPointer, value: types.Type) -> Definition:
    def emit(builder: ir.IRBuilder, place: ir.Value, lanes: ir.Value) -> None:
        write(builder, place, _rounded(builder, lanes, address.dtype))

    return types.void(address, _lanes), emitting(emit)


@intrinsic
def scatter(
    _: object, address: types.CPointer, pair_stride: types.Integer, odd_stride: types.Integer, value: types.Type
) -> Definition:
    """Lane i goes to element (i // 2) * pair_stride + (i % 2) * odd_stride."""

    def emit(builder: ir.IRBuilder, start: ir.Value, pair: ir.Value, odd: ir.Value, lanes: ir.Value) -> None:
        elements = _rounded(builder, lanes, address.dtype)
        for lane in range(LANES):
            place = builder.gep(start, [builder.mul(pair, pair.type(lane // 2))])
            place = builder.gep(place, [odd]) if lane % 2 else place
            builder.store(builder.extract_element(elements, ir.IntType(32)(lane)), place)

    return types.void(address, types.int64, types.int64, _lanes), emitting(emit)


@intrinsic
def splat(_: object, scalar: types.Number) -> Definition:
    return _lanes(types.float32), emitting(broadcast)


@intrinsic(prefer_literal=True)
def unpaired(_: object, pairs: types.Type, half: types.IntegerLiteral) -> Definition:
    """The first or the second of the two bfloat16 values that each lane's bits hold."""

    def emit(builder: ir.IRBuilder, lanes: ir.Value, _: ir.Value) -> ir.Value:
        return half_of_pairs(builder, builder.bitcast(lanes, WORDS), half.literal_value)

    return _lanes(_lanes, half), emitting(emit)


@intrinsic(prefer_literal=True)
def doubled(_: object, value: types.Type, half: types.IntegerLiteral) -> Definition:
    """The first or the second eight lanes, each twice in a row."""
    order = WORDS([(half.literal_value * LANES + lane) // 2 for lane in range(LANES)])
    return _lanes(_lanes, half), emitting(lambda builder, lanes, _: builder.shuffle_vector(lanes, lanes, order))


@intrinsic
def flushed(_: object, value: types.Type) -> Definition:
    """With zero in place of a subnormal."""

    def emit(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
        tiny = builder.fcmp_ordered("<", call(builder, "llvm.fabs.v16f32", FLOATS, lanes), FLOATS(2.0**-126))
        return builder.select(tiny, FLOATS(0.0), lanes)

    return _lanes(_lanes), emitting(emit)


@intrinsic
def keep_lanes(_: object, value: types.Type, first: types.Integer, last: types.Integer, fill: types.Type) -> Definition:
    """Lanes `first` to `last`, both included, of `value`, and the others of `fill`."""

    def emit(builder: ir.IRBuilder, kept: ir.Value, low: ir.Value, high: ir.Value, others: ir.Value) -> ir.Value:
        lane, low, high = WORDS(list(range(LANES))), broadcast(builder, low), broadcast(builder, high)
        inside = builder.and_(builder.icmp_signed(">=", lane, low), builder.icmp_signed("<=", lane, high))
        return builder.select(inside, kept, others)

    return _lanes(_lanes, types.int32, types.int32, _lanes), emitting(emit)


def _larger(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """`right` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _elementwise(combine: _Combine) -> Callable[[Lanes, Lanes], Lanes]:
    @intrinsic
    def apply(_: object, left: types.Type, right: types.Type) -> Definition:
        return _lanes(_lanes, _lanes), emitting(combine)

    return apply


def _reduction(combine: _Combine) -> Callable[[Lanes], Lanes]:
    def emit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        for distance in (8, 4, 2, 1):
            partners = WORDS([lane ^ distance for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
        return value

    @intrinsic
    def apply(_: object, value: types.Type) -> Definition:
        return _lanes(_lanes), emitting(emit)

    return apply


maximum = _elementwise(_larger)
# These two put their result in every lane.
total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(_larger)


@intrinsic
def fma(_: object, left: types.Type, right: types.Type, addend: types.Type) -> Definition:
    return _lanes(_lanes, _lanes, _lanes), emitting(multiply_add)


@intrinsic
def sqrt(_: object, value: types.Type) -> Definition:
    return _lanes(_lanes), emitting(lambda builder, lanes: call(builder, "llvm.sqrt.v16f32", FLOATS, lanes))


@intrinsic
def exp(_: object, value: types.Type) -> Definition:
    """2**n * e**r with |r| <= ln(2) / 2, to float32's last bit or two. 0 below -87.7, and NaN stays NaN."""

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        x = _larger(builder, FLOATS(-88.0), x)
        x = builder.select(builder.fcmp_ordered(">", x, FLOATS(88.0)), FLOATS(88.0), x)
        rounder = FLOATS(_ROUNDER + 127)  # n + 127 is the exponent field of 2**n
        shifted = multiply_add(builder, x, FLOATS(1 / math.log(2)), rounder)
        n = builder.fsub(shifted, rounder)
        coarse = 355 / 512  # ln(2) in few bits, so that n times it is exact
        r = multiply_add(builder, n, FLOATS(coarse - math.log(2)), multiply_add(builder, n, FLOATS(-coarse), x))
        series = FLOATS(1 / math.factorial(6))
        for power in reversed(range(6)):
            series = multiply_add(builder, series, r, FLOATS(1 / math.factorial(power)))
        return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS))

    return _lanes(_lanes), emitting(emit)


def _teach(operation: Callable[..., object], instruction: _Combine) -> None:
    apply = _elementwise(instruction)

    @overload(operation)
    def _(left, right):  # type: ignore[no-untyped-def]  # numba wants both signatures alike
        return (lambda left, right: apply(left, right)) if left == right == _lanes else None


_teach(operator.add, ir.IRBuilder.fadd)
_teach(operator.sub, ir.IRBuilder.fsub)
_teach(operator.mul, ir.IRBuilder.fmul)
_teach(operator.truediv, ir.IRBuilder.fdiv)
