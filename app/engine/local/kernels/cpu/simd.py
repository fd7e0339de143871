"""Sixteen float32 lanes as one numba value, and pointers to load them from. bfloat16 is held as uint16."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
FLOATS = ir.VectorType(ir.FloatType(), LANES)
WORDS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)

# For functions that only other kernels call: no reference counts, no Python wrapper.
kernel = njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _Lanes()
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def call(builder: Any, name: str, returns: Any, *arguments: Any) -> Any:
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def broadcast(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, WORDS(0))


def _load(builder: Any, address: Any, vector: Any) -> Any:
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=2)


def _rounded(builder: Any, value: Any, element: Any) -> Any:
    """Lanes as the elements of an array: float32 as it is, bfloat16 rounded to the nearest, ties to even."""
    if element == types.float32:
        return value
    bits = builder.bitcast(value, WORDS)
    odd = builder.and_(builder.lshr(bits, WORDS(16)), WORDS(1))
    return builder.trunc(builder.lshr(builder.add(bits, builder.add(odd, WORDS(0x7FFF))), WORDS(16)), _HALVES)


@intrinsic
def pointer(_: Any, array: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_array(array)(context, builder, values[0]).data

    return types.CPointer(array.dtype)(array), emit


@intrinsic
def at(_: Any, address: Any, elements: Any) -> Any:
    return address(address, types.int64), lambda context, builder, signature, v: builder.gep(v[0], [v[1]])


@intrinsic
def item_bytes(_: Any, address: Any) -> Any:
    return types.int64(address), lambda *_: ir.IntType(64)(address.dtype.bitwidth // 8)


@intrinsic
def load(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if address.dtype == types.float32:
            return _load(builder, values[0], FLOATS)
        return builder.bitcast(builder.shl(builder.zext(_load(builder, values[0], _HALVES), WORDS), WORDS(16)), FLOATS)

    return _lanes(address), emit


@intrinsic
def store(_: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        elements = _rounded(builder, values[1], address.dtype)
        builder.store(elements, builder.bitcast(values[0], elements.type.as_pointer()), align=2)

    return types.void(address, _lanes), emit


@intrinsic
def scatter(_: Any, address: Any, pair_stride: Any, odd_stride: Any, value: Any) -> Any:
    """SequenceGroup i goes to element (i // 2) * pair_stride + (i % 2) * odd_stride."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        elements = _rounded(builder, values[3], address.dtype)
        for lane in range(LANES):
            place = builder.gep(values[0], [builder.mul(values[1], values[1].type(lane // 2))])
            place = builder.gep(place, [values[2]]) if lane % 2 else place
            builder.store(builder.extract_element(elements, ir.IntType(32)(lane)), place)

    return types.void(address, types.int64, types.int64, _lanes), emit


@intrinsic
def splat(_: Any, scalar: Any) -> Any:
    return _lanes(types.float32), lambda context, builder, signature, values: broadcast(builder, values[0])


@intrinsic
def keep_lanes(_: Any, value: Any, first: Any, last: Any, fill: Any) -> Any:
    """Lanes `first` to `last`, both included, of `value`, and the others of `fill`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lane = WORDS(list(range(LANES)))
        low, high = (broadcast(builder, bound) for bound in values[1:3])
        inside = builder.and_(builder.icmp_signed(">=", lane, low), builder.icmp_signed("<=", lane, high))
        return builder.select(inside, values[0], values[3])

    return _lanes(_lanes, types.int32, types.int32, _lanes), emit


def _larger(builder: Any, left: Any, right: Any) -> Any:
    """`right` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _elementwise(combine: Callable[..., Any]) -> Any:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        return _lanes(_lanes, _lanes), lambda context, builder, signature, values: combine(builder, *values)

    return apply


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = values[0]
        for distance in (8, 4, 2, 1):
            partners = WORDS([lane ^ distance for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
        return value

    @intrinsic
    def apply(_: Any, value: Any) -> Any:
        return _lanes(_lanes), emit

    return apply


maximum = _elementwise(_larger)
# These two put their result in every lane.
total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(_larger)


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    return _lanes(_lanes, _lanes, _lanes), lambda c, builder, s, v: call(builder, "llvm.fmuladd.v16f32", FLOATS, *v)


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    return _lanes(_lanes), lambda context, builder, signature, v: call(builder, "llvm.sqrt.v16f32", FLOATS, v[0])


@intrinsic
def exp(_: Any, value: Any) -> Any:
    """2**n * e**r with |r| <= ln(2) / 2, to float32's last bit or two. 0 below -87.7, and NaN stays NaN."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def fma(left: Any, right: Any, addend: Any) -> Any:
            return call(builder, "llvm.fmuladd.v16f32", FLOATS, left, right, addend)

        x = _larger(builder, FLOATS(-88.0), values[0])
        x = builder.select(builder.fcmp_ordered(">", x, FLOATS(88.0)), FLOATS(88.0), x)
        # Adding this leaves n + 127, which is the exponent field of 2**n, in the low bits.
        rounder = FLOATS(1.5 * 2**23 + 127)
        shifted = fma(x, FLOATS(1 / math.log(2)), rounder)
        n = builder.fsub(shifted, rounder)
        coarse = 355 / 512  # ln(2) in few bits, so that n times it is exact
        r = fma(n, FLOATS(coarse - math.log(2)), fma(n, FLOATS(-coarse), x))
        series = FLOATS(1 / math.factorial(6))
        for power in reversed(range(6)):
            series = fma(series, r, FLOATS(1 / math.factorial(power)))
        return builder.fmul(series, builder.bitcast(builder.shl(builder.bitcast(shifted, WORDS), WORDS(23)), FLOATS))

    return _lanes(_lanes), emit


def _teach(operation: Callable[..., Any], instruction: Callable[..., Any]) -> None:
    apply = _elementwise(instruction)

    @overload(operation)
    def _(left, right):  # type: ignore[no-untyped-def]  # numba wants both signatures alike
        return (lambda left, right: apply(left, right)) if left == right == _lanes else None


_teach(operator.add, ir.IRBuilder.fadd)
_teach(operator.sub, ir.IRBuilder.fsub)
_teach(operator.mul, ir.IRBuilder.fmul)
_teach(operator.truediv, ir.IRBuilder.fdiv)
