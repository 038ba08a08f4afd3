"""The exponential and the logarithm of `Lanes`, to float32's rounding. Both pass on a NaN."""

import math
from typing import Any

from shapeloss._utils.jit import inlined
from shapeloss._utils.simd import exponent, if_less, maximum, multiply_add, power_of_two, splat

_LEAST_POWER = -60

UNDERFLOW = _LEAST_POWER * math.log(2)
"""Below this `exp` gives 0. So not even its square is a denormal, which many CPUs are slow at."""

_LOG_2 = math.log(2)
_LOG_2_HEAD = 355 / 512  # so short that its multiples are exact
_ROUNDER = 1.5 * 2**23  # a float this large has no fraction

# Taylor series, the highest power first: of exp(r) in r, and of 2 atanh(s) / s in s².
_EXP = tuple(1 / math.factorial(n) for n in reversed(range(8)))
_ATANH = tuple(2 / (2 * n + 1) for n in reversed(range(5)))


@inlined
def exp(x: Any) -> Any:
    """For `x ≤ 0`, as `2ᵏ exp(r)` with a small `r`."""
    k = multiply_add(x, 1 / _LOG_2, _ROUNDER) - _ROUNDER
    r = multiply_add(k, _LOG_2_HEAD - _LOG_2, multiply_add(k, -_LOG_2_HEAD, x))
    scale = power_of_two(maximum(_LEAST_POWER, k))  # a discarded denormal is as slow
    return if_less(x, UNDERFLOW, 0, _polynomial(_EXP, r) * scale)


@inlined
def log1p(x: Any) -> Any:
    """For `x ≥ 0`, as `log(2ᵏ (1 + f))` with a small `f`."""
    k = exponent((1 + x) * math.sqrt(2))
    scale = power_of_two(0 - k)
    f = multiply_add(x, scale, scale - 1)
    s = f / (2 + f)
    return multiply_add(s, _polynomial(_ATANH, s * s), k * _LOG_2)


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Any) -> Any:
    value = splat(coefficients[0])
    for n in range(1, len(coefficients)):
        value = multiply_add(value, x, coefficients[n])
    return value
