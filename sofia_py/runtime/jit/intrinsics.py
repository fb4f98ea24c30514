"""Machine operations that numba does not expose, in LLVM IR that is portable to any little-endian CPU."""

from typing import Any

from sofia_py.runtime.jit.decorators import intrinsic

MASK_LANES = 64  # The number of values that one bit mask covers.


def get_element_pointer(context: Any, builder: Any, array_type: Any, location: Any, count: Any, pointee: Any) -> Any:
    """Return a pointer to `count` elements at `location`, an (array, start) pair, with numba's bounds checks."""
    from numba.core import cgutils

    array, start = location
    view = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        limit = builder.add(view.nitems, start.type(1))
        for index in start, builder.add(start, count):
            cgutils.do_boundscheck(context, builder, index, limit)
    return builder.bitcast(builder.gep(view.data, [start]), pointee.as_pointer())


@intrinsic
def view_array_at(_: Any, address: Any, length: Any, like: Any) -> Any:
    """Return a view of `length` elements at `address`, typed as `like`. The caller must keep that memory alive."""
    from numba import types

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array, item_size = context.make_array(like)(context, builder), values[1].type(like.dtype.bitwidth // 8)
        data = builder.inttoptr(values[0], array.data.type)
        context.populate_array(
            array, data=data, shape=[values[1]], strides=[item_size], itemsize=item_size, meminfo=None
        )
        return array._getvalue()

    return like(types.int64, types.int64, like), generate_ir


@intrinsic
def load_word(_: Any, text: Any, start: Any) -> Any:
    """Return `text[start : start + 8]` as one little-endian uint64."""
    from numba import types

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = values[1].type
        return builder.load(get_element_pointer(context, builder, text, values, word(8), word), align=1)

    return types.uint64(text, types.int64), generate_ir


@intrinsic
def store_word(_: Any, text: Any, start: Any, word: Any) -> Any:
    """Write the uint64 `word` to `text[start : start + 8]`."""
    from numba import types

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointee = values[2].type
        builder.store(values[2], get_element_pointer(context, builder, text, values[:2], pointee(8), pointee), align=1)

    return types.void(text, types.int64, types.uint64), generate_ir


@intrinsic
def prefetch(_: Any, array: Any, start: Any) -> Any:
    """Prefetch the cache line of `array[start]`."""
    from llvmlite import ir
    from numba import types
    from numba.core import cgutils

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = get_element_pointer(context, builder, array, values, values[1].type(1), ir.IntType(8))
        flag = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, flag(0), flag(2), flag(1)])  # The flags select a read, L2 and the data cache.

    return types.void(array, types.int64), generate_ir


@intrinsic
def copy_bytes(_: Any, target: Any, offset: Any, source: Any, start: Any, count: Any) -> Any:
    """Copy `count` bytes from `source[start]` to `target[offset]`, and return `offset + count`."""
    from llvmlite import ir
    from numba import types
    from numba.core import cgutils

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        destination = get_element_pointer(context, builder, target, values[:2], values[4], ir.IntType(8))
        origin = get_element_pointer(context, builder, source, values[2:4], values[4], ir.IntType(8))
        cgutils.raw_memcpy(builder, destination, origin, values[4], 1)
        return builder.add(values[1], values[4])

    return types.int64(target, types.int64, source, types.int64, types.int64), generate_ir


@intrinsic
def mask_bytes_between(_: Any, text: Any, start: Any, low: Any, high: Any) -> Any:
    """Return a mask with bit i set where `low <= text[start + i] <= high`."""
    from llvmlite import ir
    from numba import types

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word, vector = values[1].type, ir.VectorType(ir.IntType(8), MASK_LANES)
        lanes = builder.load(get_element_pointer(context, builder, text, values[:2], word(MASK_LANES), vector), align=1)
        lows, highs = (_broadcast_lanes(builder, builder.trunc(end, vector.element)) for end in values[2:])
        is_between = builder.icmp_unsigned("<=", builder.sub(lanes, lows), builder.sub(highs, lows))
        return builder.bitcast(is_between, word)

    return types.uint64(text, types.int64, types.int64, types.int64), generate_ir


def _broadcast_lanes(builder: Any, value: Any) -> Any:
    from llvmlite import ir

    index = ir.IntType(32)
    first = builder.insert_element(ir.VectorType(value.type, MASK_LANES)(None), value, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, MASK_LANES)(None))


def _define_comparison(floats: Any, relation: str, by_magnitude: bool) -> Any:
    from llvmlite import ir
    from numba import types

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = values[1].type
        vector, integers = ir.VectorType(ir.FloatType(), MASK_LANES), ir.VectorType(ir.IntType(32), MASK_LANES)
        pointer = get_element_pointer(context, builder, floats, values[:2], word(MASK_LANES), vector)
        lanes = builder.load(pointer, align=4)
        if by_magnitude:
            unsigned = builder.and_(builder.bitcast(lanes, integers), integers([2**31 - 1] * MASK_LANES))
            lanes = builder.bitcast(unsigned, vector)
        return builder.bitcast(builder.fcmp_ordered(relation, lanes, _broadcast_lanes(builder, values[2])), word)

    return types.uint64(floats, types.int64, types.float32), generate_ir


@intrinsic
def mask_lanes_at_most(_: Any, floats: Any, start: Any, bound: Any) -> Any:
    """Return a mask with bit i set where `floats[start + i] <= bound`."""
    return _define_comparison(floats, "<=", by_magnitude=False)


@intrinsic
def mask_lanes_abs_at_least(_: Any, floats: Any, start: Any, bound: Any) -> Any:
    """Return a mask with bit i set where `abs(floats[start + i]) >= bound`."""
    return _define_comparison(floats, ">=", by_magnitude=True)


def _define_bit_count(emit_count: Any) -> Any:
    from numba import types

    return types.int64(types.uint64), lambda context, builder, signature, values: emit_count(builder, values[0])


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Return the number of trailing zero bits of a uint64; 64 for 0."""
    return _define_bit_count(lambda builder, value: builder.cttz(value, _make_false_constant()))


@intrinsic
def count_leading_zeros(_: Any, word: Any) -> Any:
    """Return the number of leading zero bits of a uint64; 64 for 0."""
    return _define_bit_count(lambda builder, value: builder.ctlz(value, _make_false_constant()))


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    """Return the number of set bits of a uint64."""
    return _define_bit_count(lambda builder, value: builder.ctpop(value))


@intrinsic
def swap_bytes(_: Any, word: Any) -> Any:
    """Return a uint64 with its byte order reversed."""
    from numba import types

    return types.uint64(types.uint64), lambda context, builder, signature, values: builder.bswap(values[0])


def _make_false_constant() -> Any:
    from llvmlite import ir

    return ir.IntType(1)(0)


def _define_bitcast(source: str, target: str) -> Any:
    from numba import types

    def generate_ir(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.bitcast(values[0], context.get_value_type(signature.return_type))

    return getattr(types, target)(getattr(types, source)), generate_ir


@intrinsic
def float_to_bits(_: Any, value: Any) -> Any:
    """Return the bits of a float32 as an int32. For non-negative floats this preserves the order."""
    return _define_bitcast("float32", "int32")


@intrinsic
def bits_to_float(_: Any, bits: Any) -> Any:
    """Return the float32 with the bits of an int32."""
    return _define_bitcast("int32", "float32")


@intrinsic
def double_to_bits(_: Any, value: Any) -> Any:
    """Return the bits of a float64 as an int64."""
    return _define_bitcast("float64", "int64")
