"""Explicit SIMD vectors, for loops that are too short for LLVM to auto-vectorise well.

A vector holds VECTOR_BYTES bytes of one numeric type. LLVM maps it onto the registers that the CPU has.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from sofia_py.runtime.jit.array_types import Array
from sofia_py.runtime.jit.cpu import CPU_FEATURES
from sofia_py.runtime.jit.decorators import intrinsic
from sofia_py.runtime.jit.intrinsics import get_element_pointer

VECTOR_BYTES = 128
INT16_LANES, FLOAT32_LANES, FLOAT64_LANES = VECTOR_BYTES // 2, VECTOR_BYTES // 4, VECTOR_BYTES // 8
CACHE_LINE_LANES = 16  # A cache line holds this many 32-bit numbers.

# Matrix product kernels keep a PANEL_ROWS × PANEL_COLUMNS block of results in three quarters of the registers. No
# result depends on these sizes.
PANEL_ROWS, PANEL_COLUMNS = 6, 64 if CPU_FEATURES.get("avx512f") else 16


def allocate_padded_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
    """Return zeros of `shape` with the last axis padded to a multiple of VECTOR_BYTES, and aligned to it."""
    item_size = np.dtype(dtype).itemsize
    shape = (*shape[:-1], shape[-1] + -shape[-1] % (VECTOR_BYTES // item_size))
    buffer = np.zeros(math.prod(shape) * item_size + VECTOR_BYTES, np.uint8)
    start = -buffer.ctypes.data % VECTOR_BYTES
    return buffer[start : start + len(buffer) - VECTOR_BYTES].view(dtype).reshape(shape)


@cache
def _get_vector_type(dtype: Any, byte_count: int = VECTOR_BYTES) -> Any:
    """Return the numba type of a vector of `byte_count` bytes of `dtype`."""
    from llvmlite import ir
    from numba import types
    from numba.extending import models, register_model

    class VectorType(types.Type):
        element, lanes = dtype, 8 * byte_count // dtype.bitwidth

    @register_model(VectorType)
    class VectorModel(models.PrimitiveModel):
        def __init__(self, manager: Any, vector: Any) -> None:
            super().__init__(manager, vector, ir.VectorType(manager[dtype].get_value_type(), vector.lanes))

    return VectorType(f"{byte_count} bytes of {dtype}")


def _emit_broadcast(context: Any, builder: Any, value: Any, value_type: Any, vector: Any) -> Any:
    """Return `value` in every lane. A vector is returned unchanged, so operations accept a scalar or a vector."""
    from llvmlite import ir

    if value_type == vector:
        return value
    zeros, index = context.get_value_type(vector)(None), ir.IntType(32)
    first = builder.insert_element(zeros, context.cast(builder, value, value_type, vector.element), index(0))
    return builder.shuffle_vector(first, zeros, ir.VectorType(index, vector.lanes)(None))


@intrinsic
def broadcast_scalar(_: Any, value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    vector = _get_vector_type(value)

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_broadcast(context, builder, values[0], value, vector)

    return vector(value), generate_ir


@intrinsic
def broadcast_like(_: Any, vector: Any, value: Any) -> Any:
    """Return a vector of the type of `vector` with `value` in every lane."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_broadcast(context, builder, values[1], value, vector)

    return vector(vector, value), generate_ir


@intrinsic
def load_vector(_: Any, array: Any, start: Any) -> Any:
    """Return the VECTOR_BYTES bytes at `array[start]` as a vector."""
    return _define_load(array, _get_vector_type(array.dtype))


@intrinsic
def load_panel(_: Any, array: Any, start: Any) -> Any:
    """Return the PANEL_COLUMNS 32-bit values at `array[start]` as a vector."""
    return _define_load(array, _get_vector_type(array.dtype, 4 * PANEL_COLUMNS))


@intrinsic
def load_cache_line(_: Any, array: Any, start: Any) -> Any:
    """Return the CACHE_LINE_LANES 32-bit values at `array[start]` as a vector."""
    return _define_load(array, _get_vector_type(array.dtype, 4 * CACHE_LINE_LANES))


@intrinsic
def load_four_lanes(_: Any, array: Any, start: Any) -> Any:
    """Return the four 32-bit values at `array[start]` as a vector."""
    return _define_load(array, _get_vector_type(array.dtype, 16))


@intrinsic
def load_float16(_: Any, bits: Any, start: Any) -> Any:
    """Return a float32 vector from the float16 values at `bits[start]` (int16). Requires HAS_FLOAT16_CONVERSION."""
    from llvmlite import ir
    from numba import types

    vector = _get_vector_type(types.float32)

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        half_type = ir.VectorType(ir.HalfType(), FLOAT32_LANES)
        pointer = get_element_pointer(context, builder, bits, values, values[1].type(FLOAT32_LANES), half_type)
        return builder.fpext(builder.load(pointer, align=2), context.get_value_type(vector))

    return vector(bits, types.int64), generate_ir


def _define_load(array: Any, vector: Any) -> Any:
    from numba import types

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count, ir_type = values[1].type(vector.lanes), context.get_value_type(vector)
        return builder.load(get_element_pointer(context, builder, array, values, count, ir_type), align=1)

    return vector(array, types.int64), generate_ir


@intrinsic
def store_vector(_: Any, array: Any, start: Any, vector: Any) -> Any:
    """Write `vector` at `array[start]`. Their element types must match."""
    from numba import types

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        count, ir_type = values[1].type(vector.lanes), values[2].type
        builder.store(values[2], get_element_pointer(context, builder, array, values[:2], count, ir_type), align=1)

    return (types.void(array, types.int64, vector), generate_ir) if vector.element == array.dtype else None


@intrinsic
def add_scaled(_: Any, total: Any, vector: Any, scale: Any) -> Any:
    """Return total + vector * scale."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scales = _emit_broadcast(context, builder, values[2], scale, vector)
        return builder.fadd(values[0], builder.fmul(values[1], scales, flags=["contract"]), flags=["contract"])

    return vector(vector, vector, scale), generate_ir


@intrinsic
def add_squared_differences(_: Any, total: Any, vector: Any, centre: Any) -> Any:
    """Return total + (vector − centre)²."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        deltas = builder.fsub(values[1], _emit_broadcast(context, builder, values[2], centre, vector))
        return builder.fadd(values[0], builder.fmul(deltas, deltas, flags=["contract"]), flags=["contract"])

    return vector(vector, vector, centre), generate_ir


@intrinsic
def add_pair_products(_: Any, total: Any, pairs: Any, pair: Any) -> Any:
    """Return total + pairs · pair, where each int32 is a pair of int16 (x86's pmaddwd)."""
    from llvmlite import ir

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count, index = 2 * pairs.lanes, ir.IntType(32)
        factors = values[1], _emit_broadcast(context, builder, values[2], pair, pairs)
        halves = [builder.bitcast(factor, ir.VectorType(ir.IntType(16), count)) for factor in factors]
        products = builder.mul(*(builder.sext(operand, ir.VectorType(index, count)) for operand in halves))
        even, odd = (
            builder.shuffle_vector(products, products, values[0].type(list(range(first, count, 2)))) for first in (0, 1)
        )
        return builder.add(values[0], builder.add(even, odd))

    return pairs(pairs, pairs, pair), generate_ir


@intrinsic
def add_byte_products(_: Any, total: Any, pairs: Any, pair: Any) -> Any:
    """Return total + pairs · pair, where each int16 is a pair of bytes, unsigned in `pairs` and signed in `pair`.

    Each dot product saturates, as in x86's pmaddubsw, and the total wraps around.
    """
    from llvmlite import ir

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count, index = 2 * pairs.lanes, ir.IntType(32)
        shorts, wide = ir.VectorType(ir.IntType(16), count), ir.VectorType(index, count)
        factors = values[1], _emit_broadcast(context, builder, values[2], pair, pairs)
        unsigned, signed = (builder.bitcast(operand, ir.VectorType(ir.IntType(8), 2 * count)) for operand in factors)

        def multiply_bytes(first: int) -> Any:
            lane_indices = wide(list(range(first, 2 * count, 2)))
            left, right = (builder.shuffle_vector(operand, operand, lane_indices) for operand in (unsigned, signed))
            return builder.mul(builder.zext(left, wide), builder.sext(right, wide))

        sums = builder.add(multiply_bytes(0), multiply_bytes(1))
        for relation, limit in ("<", wide([-(2**15)] * count)), (">", wide([2**15 - 1] * count)):
            sums = builder.select(builder.icmp_signed(relation, sums, limit), limit, sums)
        new_total = builder.add(builder.bitcast(values[0], shorts), builder.trunc(sums, shorts))
        return builder.bitcast(new_total, values[0].type)

    return pairs(pairs, pairs, pair), generate_ir


@intrinsic
def update_abs_maxima(_: Any, maxima: Any, indices: Any, vector: Any, index: Any) -> Any:
    """Return `maxima` and `indices`, updated to |vector| and `index` in the lanes where |vector| is larger."""
    from llvmlite import ir
    from numba import types
    from numba.core import cgutils

    pair_type = types.UniTuple(vector, 2)

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        ir_type, name = values[2].type, f"llvm.fabs.v{vector.lanes}f{vector.element.bitwidth}"
        fabs = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir_type, [ir_type]), name)
        updates = builder.call(fabs, [values[2]]), _emit_broadcast(context, builder, values[3], index, vector)
        is_larger = builder.fcmp_ordered(">", updates[0], values[0])
        return context.make_tuple(
            builder, pair_type, [builder.select(is_larger, *choices) for choices in zip(updates, values)]
        )

    return pair_type(vector, vector, vector, index), generate_ir


@intrinsic
def update_minima(_: Any, minima: Any, indices: Any, vector: Any, index: Any, excluded: Any) -> Any:
    """Return (`vector`, `index`) in lanes where `vector` < `minima` and `index` ≠ `excluded`, else the first two."""
    from numba import types

    pair_type = types.UniTuple(vector, 2)

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        updates = values[2], _emit_broadcast(context, builder, values[3], index, vector)
        is_allowed = builder.fcmp_ordered("!=", updates[1], values[4])
        is_lower = builder.and_(builder.fcmp_ordered("<", updates[0], values[0]), is_allowed)
        return context.make_tuple(
            builder, pair_type, [builder.select(is_lower, *choices) for choices in zip(updates, values)]
        )

    return pair_type(vector, vector, vector, index, vector), generate_ir


@intrinsic
def select_maxima(_: Any, first: Any, second: Any) -> Any:
    """Return the lane-wise maximum of two vectors."""
    from numba import types

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        compare = builder.icmp_signed if isinstance(first.element, types.Integer) else builder.fcmp_ordered
        return builder.select(compare(">", *values), *values)

    return first(first, second), generate_ir


@intrinsic
def subtract_high_product(_: Any, total: Any, vector: Any, scale: Any) -> Any:
    """Return total − (vector * scale >> 16) in int16 (x86's pmulhw)."""
    from llvmlite import ir

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide = ir.VectorType(ir.IntType(32), vector.lanes)
        factors = values[1], _emit_broadcast(context, builder, values[2], scale, vector)
        products = builder.mul(*(builder.sext(factor, wide) for factor in factors))
        high = builder.lshr(products, wide([16] * vector.lanes))
        return builder.sub(values[0], builder.trunc(high, values[0].type))

    return vector(vector, vector, scale), generate_ir


@intrinsic
def compute_abs_differences(_: Any, vector: Any, centre: Any) -> Any:
    """Return |vector − centre| for integer lanes."""

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        deltas = builder.sub(values[0], _emit_broadcast(context, builder, values[1], centre, vector))
        zeros = deltas.type(None)
        return builder.select(builder.icmp_signed("<", deltas, zeros), builder.sub(zeros, deltas), deltas)

    return vector(vector, centre), generate_ir


@intrinsic
def mask_lanes_above(_: Any, vector: Any, bound: Any) -> Any:
    """Return a mask with bit i set where `vector[i] > bound`, for a vector of 64 integers."""
    from llvmlite import ir
    from numba import types

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        above = builder.icmp_signed(">", values[0], _emit_broadcast(context, builder, values[1], bound, vector))
        return builder.bitcast(above, ir.IntType(64))

    return types.uint64(vector, bound), generate_ir
