# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators, allow-subclassing-any
"""A vector of 16 floats for Numba kernels.

Numba's own vectoriser gives up on short loops over several arrays, which is all that our kernels
consist of. These few operations say what is meant, and LLVM maps them onto whatever registers the
processor has. `+` and `*` take two vectors, or a vector and a float32.

Numba renews a cached kernel when that kernel's file changes, not when this one does: after an
edit here, delete the `__pycache__` folder beside it.
"""

from __future__ import annotations

import math
import operator

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_FUSABLE = ("contract",)


class _VectorType(types.Type):
    def __init__(self):
        super().__init__(name="float32x16")


_VECTOR = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager, numba_type):
        super().__init__(manager, numba_type, _FLOATS)


def _constant(value, kind=_FLOATS):
    return ir.Constant(kind, [value] * LANES)


def _widen(context, builder, value, kind):
    if kind == _VECTOR:
        return value
    value = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_constant(0.0), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _constant(0, _INTEGERS))


def _address(context, builder, signature, arguments):
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    row = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(data, _FLOATS.as_pointer()), [row])


def _is_table(array):
    return isinstance(array, types.Array) and array.dtype == types.float32 and array.layout == "C"


@intrinsic
def load(_, array, row):
    """Return the `row`-th run of 16 floats in a contiguous array of any shape."""

    def generate(context, builder, signature, arguments):
        return builder.load(_address(context, builder, signature, arguments), align=4)

    return (_VECTOR(array, row), generate) if _is_table(array) else None


@intrinsic
def store(_, array, row, vector):
    """Overwrite the `row`-th run of 16 floats."""

    def generate(context, builder, signature, arguments):
        builder.store(arguments[2], _address(context, builder, signature, arguments), align=4)

    return (types.void(array, row, _VECTOR), generate) if _is_table(array) else None


@intrinsic
def accumulate(_, array, row, vector):
    """Add to the `row`-th run of 16 floats."""

    def generate(context, builder, signature, arguments):
        address = _address(context, builder, signature, arguments)
        updated = builder.fadd(builder.load(address, align=4), arguments[2], flags=_FUSABLE)
        builder.store(updated, address, align=4)

    return (types.void(array, row, _VECTOR), generate) if _is_table(array) else None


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
def exp(_, vector):
    """Return e^x for x ≤ 0 to float32 accuracy, with a floor of e^-40; NaN stays NaN.

    The floor keeps products clear of denormal numbers, which some processors take slowly.
    """

    def generate(context, builder, signature, arguments):
        (x,) = arguments
        floor = _constant(-40.0)
        x = builder.select(builder.fcmp_ordered("<", x, floor), floor, x)
        x = builder.fmul(x, _constant(math.log2(math.e)))
        rint = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_FLOATS, [_FLOATS]), f"llvm.rint.v{LANES}f32"
        )
        whole = builder.call(rint, [x])
        fraction = builder.fsub(x, whole)
        series = _constant(0.0)  # Taylor's, for 2^fraction on [-1/2, 1/2].
        for power in range(7, -1, -1):
            term = _constant(math.log(2) ** power / math.factorial(power))
            product = builder.fmul(series, fraction, flags=_FUSABLE)
            series = builder.fadd(product, term, flags=_FUSABLE) if power < 7 else term
        # Adding 2^23 leaves the biased exponent in the low bits, with no integer conversion.
        biased = builder.bitcast(builder.fadd(whole, _constant(2.0**23 + 127)), _INTEGERS)
        scale = builder.bitcast(builder.shl(biased, _constant(23, _INTEGERS)), _FLOATS)
        return builder.fmul(series, scale)

    return _VECTOR(_VECTOR), generate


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
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
