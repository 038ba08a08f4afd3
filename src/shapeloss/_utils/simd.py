"""A numba type for 16 floats that move together, which LLVM maps to whatever SIMD the CPU has.

Numba vectorises plain loops, but cannot keep a running minimum in registers across one, and has no
vector `exp`. A number stands for itself in every lane. Indices count floats in a contiguous array,
unchecked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.core.typeconv import Conversion
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_model,
    type_callable,
)

LANES = 16

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(32)
_BITS = ir.VectorType(_INDEX, LANES)


class Lanes(types.Type):
    """`LANES` float32 values."""

    def can_convert_from(self, context: Any, other: Any) -> Conversion | None:
        return Conversion.safe if isinstance(other, types.Number) else None


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, _VECTOR)


_LANES = Lanes("Lanes")
_FLOATS = types.float32[::1]


def _operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function for numba code, whose body is what `emit(builder, *arguments)` builds."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        if signature.args[0] == _FLOATS:  # an array and an index become one address
            array, index, *rest = arguments
            data = context.make_array(_FLOATS)(context, builder, array).data
            arguments = [builder.bitcast(builder.gep(data, [index]), _VECTOR.as_pointer()), *rest]
        return emit(builder, *arguments)

    # Numba reads the number of arguments off the typing function.
    typers = {
        1: lambda context, a: (signature, generate),
        2: lambda context, a, b: (signature, generate),
        3: lambda context, a, b, c: (signature, generate),
        4: lambda context, a, b, c, d: (signature, generate),
    }
    return intrinsic(typers[len(signature.args)])


def _lanewise(count: int, emit: Callable[..., Any]) -> Any:
    return _operation(_LANES(*[_LANES] * count), emit)


def _builtin(name: str, count: int) -> Any:
    def emit(builder: Any, *values: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * count)
        function = get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32")
        return builder.call(function, values)

    return _lanewise(count, emit)


def _shuffle(builder: Any, vector: Any, order: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INDEX, LANES)(order))


def _splat(builder: Any, value: Any) -> Any:
    return _shuffle(builder, builder.insert_element(_VECTOR(None), value, _INDEX(0)), [0] * LANES)


def _if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


def _if_equal(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("==", a, b), then, otherwise)


def _minimum(builder: Any, a: Any, b: Any) -> Any:
    return _if_less(builder, a, b, a, b)


def _maximum(builder: Any, a: Any, b: Any) -> Any:
    return _if_less(builder, b, a, a, b)


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, vector: Any) -> Any:
        for bit in reversed(range(LANES.bit_length() - 1)):
            swapped = _shuffle(builder, vector, [lane ^ (1 << bit) for lane in range(LANES)])
            vector = combine(builder, vector, swapped)
        return builder.extract_element(vector, _INDEX(0))

    return _operation(types.float32(_LANES), emit)


def _exponent(builder: Any, vector: Any) -> Any:
    biased = builder.lshr(builder.bitcast(vector, _BITS), _BITS(23))
    return builder.sitofp(builder.sub(biased, _BITS(127)), _VECTOR)


def _power_of_two(builder: Any, vector: Any) -> Any:
    # Adding 2²³ moves a whole number into the lowest bits.
    biased = builder.bitcast(builder.fadd(vector, _VECTOR(2.0**23 + 127)), _BITS)
    return builder.bitcast(builder.shl(biased, _BITS(23)), _VECTOR)


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, address, align=4)


load = _operation(_LANES(_FLOATS, types.intp), lambda builder, at: builder.load(at, align=4))
store = _operation(types.void(_FLOATS, types.intp, _LANES), _store)
splat = _operation(_LANES(types.float32), _splat)
count_from = _operation(
    _LANES(types.float32),
    lambda builder, first: builder.fadd(_splat(builder, first), _VECTOR(list(range(LANES)))),
)
lowest = _reduction(_minimum)
highest = _reduction(_maximum)
total = _reduction(ir.IRBuilder.fadd)
if_less = _lanewise(4, _if_less)
if_equal = _lanewise(4, _if_equal)
minimum = _lanewise(2, _minimum)  # these two pass on a NaN in their second argument
maximum = _lanewise(2, _maximum)
exponent = _lanewise(1, _exponent)  # floor(log2(x)), of a positive x
power_of_two = _lanewise(1, _power_of_two)  # of a whole number from -126 to 127
multiply_add = _builtin("fmuladd", 3)
magnitude = _builtin("fabs", 1)
sqrt = _builtin("sqrt", 1)
copysign = _builtin("copysign", 2)


@lower_cast(types.Number, Lanes)
def _from_number(context: Any, builder: Any, kind: Any, _: Any, value: Any) -> Any:
    return _splat(builder, context.cast(builder, value, kind, types.float32))


def _overload(emit: Callable[..., Any], *symbols: Callable[..., Any]) -> None:
    def typer(a: Any, b: Any) -> Any:
        return _LANES(_LANES, _LANES) if _LANES in (a, b) else None

    for symbol in symbols:
        type_callable(symbol)(lambda context: typer)
        lower_builtin(symbol, Lanes, Lanes)(lambda context, builder, _, ab: emit(builder, *ab))


_overload(ir.IRBuilder.fadd, operator.add, operator.iadd)
_overload(ir.IRBuilder.fsub, operator.sub)
_overload(ir.IRBuilder.fmul, operator.mul)
_overload(ir.IRBuilder.fdiv, operator.truediv)
