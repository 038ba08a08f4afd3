"""A numba type for 16 floats that move together, which LLVM maps to whatever SIMD the CPU has.

Numba vectorises plain loops, but cannot keep a running minimum in registers across one, and that
is the distance transform's inner loop. Indices count floats in a contiguous array, unchecked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, overload, register_model

LANES = 16

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INDEX = ir.IntType(32)


class Lanes(types.Type):
    """`LANES` float32 values."""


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


def _lowest(builder: Any, vector: Any) -> Any:
    for bit in range(LANES.bit_length() - 1):
        swapped = _shuffle(builder, vector, [lane ^ (1 << bit) for lane in range(LANES)])
        vector = _if_less(builder, vector, swapped, vector, swapped)
    return builder.extract_element(vector, _INDEX(0))


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, address, align=4)


load = _operation(_LANES(_FLOATS, types.intp), lambda builder, at: builder.load(at, align=4))
store = _operation(types.void(_FLOATS, types.intp, _LANES), _store)
splat = _operation(_LANES(types.float32), _splat)
count_from = _operation(
    _LANES(types.float32),
    lambda builder, first: builder.fadd(_splat(builder, first), _VECTOR(list(range(LANES)))),
)
lowest = _operation(types.float32(_LANES), _lowest)
highest = _operation(
    types.float32(_LANES), lambda builder, a: builder.fneg(_lowest(builder, builder.fneg(a)))
)
if_less = _lanewise(4, _if_less)
minimum = _lanewise(2, lambda builder, a, b: _if_less(builder, a, b, a, b))
maximum = _lanewise(2, lambda builder, a, b: _if_less(builder, b, a, a, b))
magnitude = _builtin("fabs", 1)
sqrt = _builtin("sqrt", 1)
copysign = _builtin("copysign", 2)


def _overload(symbol: Callable[..., Any], emit: Callable[..., Any]) -> None:
    operation = _lanewise(2, emit)
    overload(symbol)(lambda a, b: (lambda a, b: operation(a, b)) if a == b == _LANES else None)


_overload(operator.add, ir.IRBuilder.fadd)
_overload(operator.sub, ir.IRBuilder.fsub)
_overload(operator.mul, ir.IRBuilder.fmul)
