"""Intel's matrix unit, AMX: five instructions on eight registers, each of up to 16 rows by 64 bytes.

Every instruction takes a `unit`: a thread's own UNIT_FLOATS of memory. It holds the registers' shapes, and in the
modelled mode the registers too, so that all code above this file can be tested on any CPU.
"""

import ctypes
import os

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from .compiler import FEATURES, Definition, kernel
from .simd import LANES, Pointer, as_bytes, at, flushed, fma, load, splat, store, unpaired

ROW_BYTES = 64
REGISTER_FLOATS = LANES * LANES
UNIT_FLOATS = LANES + 8 * REGISTER_FLOATS
_PALETTE, _ROW_BYTES_AT, _ROWS_AT = 0, 16, 48  # bytes of the shapes, as ldtilecfg reads them
_SYS_ARCH_PRCTL, _ASK_PERMISSION, _FOR_TILE_DATA = 158, 0x1023, 18


def _mode() -> str:
    """Linux lends the registers only to a process that has asked, and some virtual machines refuse."""
    asked = os.environ.get("LASTTOKEN_AMX")
    if asked in ("off", "modelled"):
        return asked
    present = {"+amx-tile", "+amx-bf16"} <= set(FEATURES)
    granted = present and ctypes.CDLL(None).syscall(_SYS_ARCH_PRCTL, _ASK_PERMISSION, _FOR_TILE_DATA) == 0
    return "amx" if granted else "off"


MODE = _mode()
IN_USE = MODE != "off"


@kernel
def forget_shapes(unit: Pointer) -> None:
    for byte in range(ROW_BYTES):
        as_bytes(unit)[byte] = 0


@kernel
def set_shape(unit: Pointer, first: int, last: int, rows: int, row_bytes: int) -> None:
    """Of the registers `first` to `last`. It counts from the next `load_shapes`."""
    shapes = as_bytes(unit)
    shapes[_PALETTE] = 1
    for register in range(first, last + 1):
        shapes[_ROWS_AT + register], shapes[_ROW_BYTES_AT + 2 * register] = rows, row_bytes


@kernel
def rows_of(unit: Pointer, register: int) -> int:
    return int(as_bytes(unit)[_ROWS_AT + register])


@kernel
def _bytes_of(unit: Pointer, register: int) -> int:
    return int(as_bytes(unit)[_ROW_BYTES_AT + 2 * register])


@kernel
def _row(unit: Pointer, register: int, row: int) -> Pointer:
    return at(unit, LANES + register * REGISTER_FLOATS + row * LANES)


@kernel
def clear(unit: Pointer, register: int) -> None:
    for row in range(LANES):
        store(_row(unit, register, row), splat(0))


@kernel
def load_shapes(unit: Pointer) -> None:
    """This clears every register. A thread does it anew in each phase: oneDNN sets other shapes on the same threads."""
    for register in range(8):
        clear(unit, register)


@kernel
def load_register(unit: Pointer, register: int, source: Pointer) -> None:
    """Its rows lie end to end."""
    size = _bytes_of(unit, register)
    for row in range(rows_of(unit, register)):
        for byte in range(size):
            as_bytes(_row(unit, register, row))[byte] = as_bytes(source)[row * size + byte]


@kernel
def store_register(unit: Pointer, register: int, target: Pointer) -> None:
    """For sums, whose rows are whole."""
    for row in range(rows_of(unit, register)):
        store(at(target, row * LANES), load(_row(unit, register, row)))


@kernel
def add_products(unit: Pointer, sums: int, left: int, right: int) -> None:
    """tdpbf16ps, bit for bit. The even inputs and the odd ones are summed apart, and subnormals count as zero."""
    rows, pairs = rows_of(unit, sums), rows_of(unit, right)
    fits = rows == rows_of(unit, left) and 4 * pairs == _bytes_of(unit, left)
    fits = fits and _bytes_of(unit, sums) == _bytes_of(unit, right) == ROW_BYTES
    for row in range(rows):
        even = odd = splat(0 if fits else np.nan)  # where the hardware would fault
        for pair in range(pairs):
            factors = splat(_row(unit, left, row)[pair])
            columns = load(_row(unit, right, pair))
            even = flushed(fma(flushed(unpaired(factors, 0)), flushed(unpaired(columns, 0)), even))
            odd = flushed(fma(flushed(unpaired(factors, 1)), flushed(unpaired(columns, 1)), odd))
        place = _row(unit, sums, row)
        store(place, flushed(flushed(load(place)) + flushed(even + odd)))


def _instruction(text: str, *operands: types.Type) -> Definition:
    """Literal operands are registers' numbers, which fill the braces. $0 is the last pointer, and $1 a row's bytes."""
    registers = [each.literal_value for each in operands if isinstance(each, types.IntegerLiteral)]
    place = max(index for index, each in enumerate(operands) if isinstance(each, types.CPointer))

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> None:
        word, stride = ir.IntType(64), ir.IntType(64)(ROW_BYTES)
        if text.startswith("tileloadd"):
            shapes = builder.bitcast(values[0], ir.IntType(8).as_pointer())
            stride = builder.zext(builder.load(builder.gep(shapes, [word(_ROW_BYTES_AT + 2 * registers[0])])), word)
        kind = ir.FunctionType(ir.VoidType(), [values[place].type, word])
        builder.asm(kind, text.format(*registers), "r,r,~{memory}", [values[place], stride], side_effect=True)

    return types.void(*operands), emit


if MODE == "amx":
    binding.initialize_native_asmparser()
    _real = intrinsic(prefer_literal=True)
    clear = _real(lambda _, unit, register: _instruction("tilezero %tmm{}", unit, register))
    load_shapes = _real(lambda _, unit: _instruction("ldtilecfg ($0)", unit))
    load_register = _real(lambda _, unit, into, source: _instruction("tileloadd ($0,$1), %tmm{}", unit, into, source))
    store_register = _real(lambda _, unit, of, target: _instruction("tilestored %tmm{}, ($0,$1)", unit, of, target))
    add_products = _real(
        lambda _, unit, sums, left, right: _instruction("tdpbf16ps %tmm{2}, %tmm{1}, %tmm{0}", unit, sums, left, right)
    )
