"""Parsing and formatting of numbers inside kernels.

Input text ends with PADDING. A `write_` function returns the offset after its output, and may overwrite up to
WRITE_PADDING_BYTES beyond it.
"""

import numpy as np

from sofia_py.runtime.jit.array_types import Bytes, f32, f64, i32, i64, u32, u64
from sofia_py.runtime.jit.decorators import inline
from sofia_py.runtime.jit.intrinsics import (
    bits_to_float,
    count_leading_zeros,
    count_trailing_zeros,
    double_to_bits,
    float_to_bits,
    load_word,
    store_word,
)

PADDING = b"\n" + bytes(80)
TAB, NEWLINE, RETURN, SPACE, HASH, PLUS, COMMA, MINUS, POINT, ZERO, COLON, QUESTION_MARK = b"\t\n\r #+,-.0:?"
LETTER_E = ord("e")
FLOAT32_MAX = 3.4028235677973362e38  # The largest double that rounds to a finite float32.

INTEGER_POWERS_OF_TEN = 10 ** np.arange(19)
POWERS_OF_TEN = np.array([float(f"1e{power}") for power in range(309)])

WRITE_PADDING_BYTES = 16
MAX_NUMBER_BYTES = len("-1.23456789e-38")
DEFAULT_PRECISION, FULL_PRECISION = 6, 9  # Nine digits are enough to read any float32 back exactly.

_BELOW_THOUSAND = np.arange(1000, dtype=np.uint32)
# The three digits of 0 to 999, one in each byte.
_DIGIT_TRIPLES = _BELOW_THOUSAND // 100 | _BELOW_THOUSAND // 10 % 10 << 8 | _BELOW_THOUSAND % 10 << 16
_DECADES = np.array([float(f"1e{power}") for power in range(-64, 64)])
# For each biased exponent of a float32, the power of ten at or below the spacing of its values.
_SPACING_EXPONENTS = np.floor((np.maximum(np.arange(256), 1) - 150) * np.log10(2)).astype(np.int64)
_BYTE_ORDER_MARK = int.from_bytes(b"\xef\xbb\xbf", "little")
_ASCII_ZEROS = 0x3030303030303030
_ZERO_POINT_ZEROS = int.from_bytes(b"0.000000", "little")


def pad_text(data: bytes) -> Bytes:
    """Return `data` followed by PADDING, as a uint8 array."""
    return np.frombuffer(data + PADDING, np.uint8)


@inline
def get_byte(text: Bytes, offset: int) -> int:
    return i64(text[u64(offset)])


@inline
def is_digit(byte: int) -> bool:
    return u64(byte - ZERO) < u64(10)


@inline
def is_blank(byte: int) -> bool:
    return byte == SPACE or byte == TAB


@inline
def is_token_end(byte: int) -> bool:
    return byte == SPACE or byte == NEWLINE or byte == TAB or byte == RETURN or byte == HASH


@inline
def skip_blanks(text: Bytes, offset: int) -> int:
    """Return the first offset from `offset` on that is neither a space nor a tab."""
    while is_blank(get_byte(text, offset)):
        offset += 1
    return offset


@inline
def skip_byte_order_mark(text: Bytes, offset: int) -> int:
    return offset + 3 if load_word(text, offset) & u64(0xFFFFFF) == u64(_BYTE_ORDER_MARK) else offset


@inline
def decode_digits(text: Bytes, offset: int, count: int) -> int:
    """Return the value of `count` digits, from one to eight, without branching."""
    word = (load_word(text, offset) & u64(0x0F0F0F0F0F0F0F0F)) << u64(-8 * count & 63)
    word = (word * u64(1 + (10 << 8)) >> u64(8)) & u64(0x00FF00FF00FF00FF)
    word = (word * u64(1 + (100 << 16)) >> u64(16)) & u64(0x0000FFFF0000FFFF)
    return i64(word * u64(1 + (10000 << 32)) >> u64(32))


@inline
def scan_digits(text: Bytes, offset: int) -> tuple[int, int]:
    """Return the value and the count of up to eight digits."""
    word = load_word(text, offset) ^ u64(0x3030303030303030)
    count = count_trailing_zeros((word | (word + u64(0x7676767676767676))) & u64(0x8080808080808080)) >> 3
    return decode_digits(text, offset, count) if count else 0, count


@inline
def scan_integer(text: Bytes, offset: int) -> tuple[int, int]:
    """Return the value of a run of digits, saturated at 2 ** 40, and the offset after it."""
    value, count = scan_digits(text, offset)
    offset += count
    if count == 8:
        while is_digit(get_byte(text, offset)):
            value = min(value * 10 + get_byte(text, offset) - ZERO, 1 << 40)
            offset += 1
    return value, offset


@inline
def scan_number(text: Bytes, start: int) -> tuple[float, int, int]:
    """Return a decimal number, the offset after it (`start` if there is none), and its digits as an integer.

    That integer is 0 only for a zero with no exponent.
    Up to 15 digits with an exponent within ±22 give the nearest double. Other numbers are within a relative 3e-16.
    """
    sign = get_byte(text, start)
    empty_end = offset = start + ((sign == MINUS) | (sign == PLUS))
    digits = exponent = 0
    while is_digit(get_byte(text, offset)):
        if digits < 10**17:
            digits = digits * 10 + get_byte(text, offset) - ZERO
        else:
            exponent += 1
        offset += 1
    if get_byte(text, offset) == POINT:
        offset += 1
        empty_end += 1
        if digits < 10**10:
            fraction, count = scan_digits(text, offset)
            digits = digits * INTEGER_POWERS_OF_TEN[u64(count)] + fraction
            exponent, offset = exponent - count, offset + count
        while is_digit(get_byte(text, offset)):
            if digits < 10**17:
                digits = digits * 10 + get_byte(text, offset) - ZERO
                exponent -= 1
            offset += 1
    if offset == empty_end:
        return 0.0, start, 0
    mantissa_end = offset
    if get_byte(text, offset) | 32 == LETTER_E:
        exponent_sign = get_byte(text, offset + 1)
        after_sign = offset + 1 + ((exponent_sign == MINUS) | (exponent_sign == PLUS))
        power, end = scan_integer(text, after_sign)
        if end > after_sign:
            exponent, offset = exponent + (-power if exponent_sign == MINUS else power), end
    if exponent > 0:
        value = f64(digits) * POWERS_OF_TEN[u64(min(exponent, 308))]
    else:
        value = f64(digits) / POWERS_OF_TEN[u64(min(-exponent, 308))]
    return value * f64(1 - 2 * (sign == MINUS)), offset, max(digits, i64(offset > mantissa_end))


@inline
def write_byte(out: Bytes, offset: int, byte: int) -> int:
    out[u64(offset)] = byte
    return offset + 1


@inline
def write_integer(out: Bytes, offset: int, value: int) -> int:
    offset = write_byte(out, offset, MINUS) - (value >= 0)
    remainder, digit_count = u64(abs(value)), u64(1)
    while remainder >= u64(INTEGER_POWERS_OF_TEN[digit_count]):
        digit_count += u64(1)
    position = end = offset + i64(digit_count)
    while position > offset:
        position -= 1
        out[u64(position)], remainder = u64(ZERO) + remainder % u64(10), remainder // u64(10)
    return end


@inline
def round_decimal(value: float, precision: int) -> int:
    """Return the sign, decimal exponent and leading digits of `value`, packed for `write_decimal`.

    A value below the float32 range becomes 0. A value above it, or NaN, becomes a number that readers reject.
    """
    magnitude = max(abs(value) if abs(value) < 1e60 else 1e60, 1e-46)
    exponent = ((double_to_bits(magnitude) >> 52) - 1023) * 78913 >> 18  # 78913 / 2 ** 18 is log10(2).
    exponent += magnitude >= _DECADES[u64(exponent + 65)]
    shift = precision - 1 - exponent
    scale, overflow = POWERS_OF_TEN[u64(abs(shift))], POWERS_OF_TEN[u64(precision)]
    digits = np.rint(magnitude * scale if shift >= 0 else magnitude / scale)
    exponent += digits == overflow
    padding_digits = (9 if precision > 6 else 6) - precision
    digits = (overflow / 10 if digits == overflow else digits) * POWERS_OF_TEN[u64(padding_digits)]
    return (exponent << 33 | (value < 0) << 32 | i32(digits)) * (magnitude > 1e-46)


@inline
def round_to_shortest(value: float) -> int:
    """Return a short decimal that reads back as `value`, a finite non-zero float32, packed for `write_decimal`.

    In units of the power of ten below the spacing of floats, the nearest integer always reads back, and at most one
    multiple of ten does. The result is the shortest, except at some powers of two and on the boundary between floats.
    """
    magnitude = f32(abs(value) if abs(value) < np.inf else 0)  # Infinity or NaN would index beyond the tables.
    previous_bits = max(i32(float_to_bits(magnitude) - 1), i32(0))
    unit_exponent = _SPACING_EXPONENTS[u64(previous_bits >> 23)]
    scale = _DECADES[u64(64 - unit_exponent)]
    scaled, spacing = f64(magnitude) * scale, (f64(magnitude) - f64(bits_to_float(i32(previous_bits)))) * scale
    nearest_ten = 10 * np.rint(0.1 * scaled)
    # The margin exceeds the rounding errors here, and those of a reader that parses to float64 first.
    digits = nearest_ten if abs(nearest_ten - scaled) < 0.499999 * spacing else np.rint(scaled)
    power = ((double_to_bits(max(digits, 1.0)) >> 52) - 1023) * 78913 >> 18
    power += digits >= _DECADES[u64(power + 65)]
    return (unit_exponent + power) << 33 | (value < 0) << 32 | i32(digits * _DECADES[u64(72 - power)])


@inline
def write_decimal(out: Bytes, offset: int, rounded: int, precision: int) -> int:
    """Write a result of `round_decimal` in the `%g` format."""
    exponent, first_six, tail = rounded >> 33, u64(u32(rounded)), u64(0)
    if precision > 6:
        first_nine, first_six = first_six, first_six // u64(1000)
        tail = u64(_DIGIT_TRIPLES[first_nine - first_six * u64(1000)]) << u64(40)
    first_three = first_six // u64(1000)
    head = u64(_DIGIT_TRIPLES[first_three])
    first_digit = ZERO + i64(head & u64(255))
    tail |= head >> u64(8) | u64(_DIGIT_TRIPLES[first_six - first_three * u64(1000)]) << u64(16)
    tail_length = (71 - count_leading_zeros(tail)) >> 3  # The digits after the first, without trailing zeros.
    tail |= u64(_ASCII_ZEROS)
    write_byte(out, offset, MINUS)
    offset += rounded >> 32 & 1

    if -4 <= exponent < 0:
        store_word(out, offset, u64(_ZERO_POINT_ZEROS))
        offset = write_byte(out, offset + 1 - exponent, first_digit)
        store_word(out, offset, tail)
        return offset + tail_length
    is_fixed = 0 <= exponent < precision
    point_shift = exponent if is_fixed else 0
    offset = write_byte(out, offset, first_digit)
    store_word(out, offset, tail)
    write_byte(out, offset + point_shift, POINT)
    store_word(out, offset + point_shift + 1, tail >> u64(8 * point_shift & 63))
    offset += tail_length + 1 if tail_length > point_shift else point_shift
    if is_fixed:
        return offset
    offset = write_byte(out, write_byte(out, offset, LETTER_E), MINUS if exponent < 0 else PLUS)
    store_word(out, offset, u64(_DIGIT_TRIPLES[u64(abs(exponent))]) >> u64(8) | u64(_ASCII_ZEROS))
    return offset + 2


@inline
def write_number(out: Bytes, offset: int, value: float, precision: int) -> int:
    """Write `value` in the `%.{precision}g` format."""
    return write_decimal(out, offset, round_decimal(value, precision), precision)
