# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-subclassing-any
# mypy: disable-error-code="import-untyped"
"""A vector of 16 floats for Numba kernels.

Numba's own vectoriser gives up on short loops over several arrays, which is all that our kernels
consist of. These few operations say what is meant, and LLVM maps them onto whatever registers the
processor has. `+` and `*` take two vectors, or a vector and a number. Arrays must be
contiguous; one of int16 is read as bfloat16. No index is checked.

Numba renews a cached kernel when that kernel's file changes, not when this one does: after an
edit here, delete the `__pycache__` folder beside it.
"""

from __future__ import annotations

import math
import operator

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, overload, register_model

from xrayprep_detector.backends.acceleration.launch import kernel

LANES = 16

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_HALVES = ir.VectorType(ir.IntType(16), LANES)
_FUSABLE = ("contract",)


class _VectorType(types.Type):
    def __init__(self):
        super().__init__(name="float32x16")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, numba_type):
        super().__init__(manager, numba_type, _FLOATS)


@kernel
def scratch(count):
    """Return room for `count` vectors, each within one cache line."""
    room = np.empty((count + 1) * LANES, np.float32)
    return room[-np.int64(room.ctypes.data) % 64 // 4 :]


def _constant(value, kind=_FLOATS):
    return ir.Constant(kind, [value] * LANES)


def _widen(context, builder, value, kind):
    if kind == _VECTOR:
        return value
    value = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_constant(0.0), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _constant(0, _INTEGERS))


def _address(context, builder, signature, arguments, floats=_FLOATS):
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    kind = _HALVES if signature.args[0].dtype == types.int16 else floats
    return builder.gep(builder.bitcast(data, kind.as_pointer()), [row])


def _is_table(array, dtypes=(types.float32, types.int16)):
    return isinstance(array, types.Array) and array.dtype in dtypes and array.layout == "C"


def _read(builder, address):
    value = builder.load(address, align=2)
    if value.type == _FLOATS:
        return value
    bits = builder.shl(builder.zext(value, _INTEGERS), _constant(16, _INTEGERS))
    return builder.bitcast(bits, _FLOATS)


@intrinsic
def load(_, array, row):
    """Return the `row`-th run of 16 numbers in an array of any shape."""

    def generate(context, builder, signature, arguments):
        return _read(builder, _address(context, builder, signature, arguments))

    return (_VECTOR(array, row), generate) if _is_table(array) else None


@intrinsic
def store(_, array, row, vector):
    """Overwrite the `row`-th run of 16 numbers."""

    def generate(context, builder, signature, arguments):
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    exact = _is_table(array, [types.float32])
    return (types.void(array, row, _VECTOR), generate) if exact else None


@intrinsic
def accumulate(_, array, row, vector):
    """Add to the `row`-th run of 16 numbers in a float32 array."""

    def generate(context, builder, signature, arguments):
        address = _address(context, builder, signature, arguments)
        updated = builder.fadd(builder.load(address, align=4), arguments[2], flags=_FUSABLE)
        builder.store(updated, address, align=4)

    exact = _is_table(array, [types.float32])
    return (types.void(array, row, _VECTOR), generate) if exact else None


@intrinsic
def zeros(_):
    """Return a vector of zeros."""
    return _VECTOR(), lambda *_: _constant(0.0)


@intrinsic
def total(_, vector):
    """Return the sum of the lanes, always added in the same order."""

    def generate(context, builder, signature, arguments):
        (value,) = arguments
        for shift in (8, 4, 2, 1):
            partners = ir.Constant(_INTEGERS, [lane ^ shift for lane in range(LANES)])
            value = builder.fadd(value, builder.shuffle_vector(value, value, partners))
        return builder.extract_element(value, ir.IntType(32)(0))

    return types.float32(_VECTOR), generate


@intrinsic
def accumulate_totals(_, array, row, a, b, c, d):
    """Add the totals of four vectors to the `row`-th run of 4 numbers in a float32 array."""

    def generate(context, builder, signature, arguments):
        def pair_up(left, right, lanes, distance):
            """Add the given lanes of `left` ‖ `right` to those `distance` further on."""
            kind = ir.VectorType(ir.IntType(32), len(lanes))
            masks = (ir.Constant(kind, [lane + shift for lane in lanes]) for shift in (0, distance))
            return builder.fadd(*(builder.shuffle_vector(left, right, mask) for mask in masks))

        # Sharing the shuffles makes this about a third of the work of four `total`s.
        evens = [start + lane for start in range(0, LANES, 4) for lane in (0, 2, LANES, LANES + 2)]
        ab, cd = (pair_up(arguments[at], arguments[at + 1], evens, 1) for at in (2, 4))
        sums = pair_up(ab, cd, evens, 1)
        for width in (8, 4):
            sums = pair_up(sums, sums, range(width), width)
        address = _address(context, builder, signature, arguments, sums.type)
        builder.store(builder.fadd(builder.load(address, align=4), sums), address, align=4)

    exact = _is_table(array, [types.float32])
    return (types.void(array, row, *[_VECTOR] * 4), generate) if exact else None


def _exp(builder, x):
    for comparison, limit in (("<", _constant(-40.0)), (">", _constant(40.0))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    # Adding this rounds to a whole number, and leaves that number's exponent in the low bits.
    magic = _constant(1.5 * 2**23 + 127)
    x = builder.fmul(x, _constant(math.log2(math.e)))
    biased = builder.fadd(x, magic)
    fraction = builder.fsub(x, builder.fsub(biased, magic))
    # Taylor's series for 2^fraction on [-1/2, 1/2].
    powers = range(7)
    *terms, series = (_constant(math.log(2) ** power / math.factorial(power)) for power in powers)
    for term in reversed(terms):
        series = builder.fadd(builder.fmul(series, fraction, flags=_FUSABLE), term, flags=_FUSABLE)
    whole = builder.shl(builder.bitcast(biased, _INTEGERS), _constant(23, _INTEGERS))
    return builder.fmul(series, builder.bitcast(whole, _FLOATS))


@intrinsic
def exp(_, vector):
    """Return e^x to about float32 accuracy, with x held to [-40, 40]; NaN stays NaN.

    The floor keeps products clear of denormal numbers, which some processors take slowly.
    """
    return _VECTOR(_VECTOR), lambda context, builder, signature, given: _exp(builder, given[0])


def _define(operation, instruction):
    @intrinsic
    def apply(_, left, right):
        def generate(context, builder, signature, arguments):
            pairs = zip(arguments, signature.args, strict=True)
            vectors = (_widen(context, builder, value, kind) for value, kind in pairs)
            return getattr(builder, instruction)(*vectors, flags=_FUSABLE)

        return _VECTOR(left, right), generate

    @overload(operation)
    def choose(left, right):
        return (lambda left, right: apply(left, right)) if _VECTOR in (left, right) else None


_define(operator.add, "fadd")
_define(operator.mul, "fmul")
