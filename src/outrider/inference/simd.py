"""Vectors of 16 fp32 numbers for Numba kernels, which LLVM maps to any processor's registers.

Numba's own vectoriser does poorly on loops as short as an attention head. These functions can be
called only from compiled code, and they check no bounds.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, register_model

LANES = 16
INTEGER, FLOAT = ir.IntType(32), ir.FloatType()
FLOATS = ir.VectorType(FLOAT, LANES)


class _VectorType(numba.types.Type):
    pass


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


vector = _VectorType("vector")


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _reader(lanes: int, result: Any) -> Any:
    def of(element: Any) -> Any:
        return ir.VectorType(element, lanes) if lanes > 1 else element

    def typed(_: Any, array: Any, index: Any) -> Any:
        def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            stored = of(context.get_data_type(array.dtype))
            pointer = _pointer(context, builder, array, *arguments)
            loaded = builder.load(builder.bitcast(pointer, stored.as_pointer()), align=1)
            if array.dtype == numba.uint16:  # bf16, whose bits are the upper half of those of fp32
                bits = builder.shl(builder.zext(loaded, of(INTEGER)), of(INTEGER)(16))
                return builder.bitcast(bits, of(FLOAT))
            return builder.fptrunc(loaded, of(FLOAT)) if array.dtype == numba.float64 else loaded

        return result(array, numba.intp), emit

    return intrinsic(typed)


load = _reader(LANES, vector)
"""load(array, index): the 16 numbers from a flat index on. A uint16 array holds bf16."""
load_one = _reader(1, numba.float32)
"""load_one(array, index): the same for one number."""


@intrinsic
def store(_: Any, array: Any, index: Any, numbers: Any) -> Any:
    """Write a vector to an fp32 array, from a flat index on."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = _pointer(context, builder, array, *arguments[:2])
        builder.store(arguments[2], builder.bitcast(pointer, FLOATS.as_pointer()), align=1)

    return numba.void(array, numba.intp, vector), emit


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """Return a vector that has this number in every lane."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        first = builder.insert_element(FLOATS(None), arguments[0], INTEGER(0))
        return builder.shuffle_vector(first, first, ir.VectorType(INTEGER, LANES)(None))

    return vector(numba.float32), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a · b + c."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, arguments)

    return vector(vector, vector, vector), emit


@intrinsic
def store_totals(_: Any, array: Any, index: Any, a: Any, b: Any, c: Any, e: Any) -> Any:
    """Write the sums of four vectors' lanes to an fp32 array, which is faster than one by one."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        def halved(left: Any, right: Any, width: int, lanes: int) -> Any:
            """Add the two halves of each run of `width` lanes, and keep `lanes` results."""
            low = [i // (width // 2) * width + i % (width // 2) for i in range(lanes)]
            masks = (ir.VectorType(INTEGER, lanes)([i + by for i in low]) for by in (0, width // 2))
            return builder.fadd(*(builder.shuffle_vector(left, right, mask) for mask in masks))

        a, b, c, e = arguments[2:]
        sums = halved(halved(a, b, 16, 16), halved(c, e, 16, 16), 8, 16)
        sums = halved(sums, sums, 4, 8)
        sums = halved(sums, sums, 2, 4)
        pointer = _pointer(context, builder, array, *arguments[:2])
        builder.store(sums, builder.bitcast(pointer, sums.type.as_pointer()), align=1)

    return numba.void(array, numba.intp, vector, vector, vector, vector), emit


@intrinsic
def power_of_two(_: Any, exponent: Any) -> Any:
    """Return 2 to the power of a whole number between −126 and 127, which is given as fp32."""

    def emit(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        biased = builder.add(builder.fptosi(arguments[0], INTEGER), INTEGER(127))
        return builder.bitcast(builder.shl(biased, INTEGER(23)), FLOAT)

    return numba.float32(numba.float32), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Ask for the memory at a flat index, which will be read soon."""

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = _pointer(context, builder, array, *arguments)
        location = builder.bitcast(pointer, ir.IntType(8).as_pointer())
        for_reading, keep_close, is_data = INTEGER(0), INTEGER(3), INTEGER(1)
        options = [for_reading, keep_close, is_data]
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [location, *options])

    return numba.void(array, numba.intp), emit


def _call(builder: Any, name: str, result: Any, arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, kind, name), arguments)
