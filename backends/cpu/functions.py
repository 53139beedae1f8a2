"""Exponentials and activations, on numbers and on vectors alike, with no call to a library."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from graphopt.backends.cpu.script import bits, intrinsic
from graphopt.backends.elements import activations
from graphopt.backends.script import ROUNDER, Expr, lanes, least, let, most, real, select

_TAIL = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)  # Abramowitz and Stegun 7.1.26
_GATES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gelu": np.vectorize(lambda x: math.erf(x / math.sqrt(2)) / 2),
    "gelu_tanh": lambda x: np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) / 2,
}
_GATE_REACH = 3.6


def unary(name: str, x: Expr) -> Expr:
    return intrinsic(name, str(x.ty.dtype), x)


def polynomial(coefficients: Sequence[float], x: Expr) -> Expr:
    return functools.reduce(lambda total, c: total * x + c, coefficients[-2::-1], real(coefficients[-1], lanes(x)))


@functools.cache
def _interpolate(function: Callable[..., np.ndarray], reach: float, degree: int) -> list[float]:
    fitted = np.polynomial.Chebyshev.interpolate(function, degree, [-reach, reach])
    return fitted.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _power_of_two(rounded: Expr) -> Expr:
    """2 ** n, from n + ROUNDER + 127. It is zero for n = -127."""
    return bits(bits(rounded, "int32") << 23, "float32")


def exp(x: Expr) -> Expr:
    x = let(least(real(88.7), most(real(-88.0), x)))
    rounded = let(x * math.log2(math.e) + (ROUNDER + 127))
    whole = let(rounded - (ROUNDER + 127))
    rest = let(whole * 2.12194440e-4 + (whole * -0.693359375 + x))  # ln 2 in two parts
    return polynomial(_interpolate(np.exp, 0.35, 6), rest) * _power_of_two(rounded)


def rough_exp2(x: Expr) -> Expr:
    """2 ** x for x <= 0, to 1e-4: enough for a result that is rounded to 8 bits."""
    x = let(most(real(-127.0), x))
    rounded = let(x + (ROUNDER + 127))
    return polynomial(_interpolate(np.exp2, 0.5, 3), let(x - (rounded - (ROUNDER + 127)))) * _power_of_two(rounded)


def _erfc(size: Expr) -> Expr:
    t = let(1.0 / (size * 0.3275911 + 1.0))
    return polynomial(_TAIL, t) * t * exp(size * (0.0 - size))


def erf(x: Expr) -> Expr:
    x = let(x)
    return intrinsic("copysign", str(x.ty.dtype), 1.0 - _erfc(let(unary("fabs", x))), x)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (exp(0.0 - x) + 1.0)


def tanh(x: Expr) -> Expr:
    x = let(x)
    near_zero = x * polynomial((1, -1 / 3, 2 / 15, -17 / 315), let(x * x))
    return select(unary("fabs", x) < 0.2, near_zero, 1.0 - 2.0 / (exp(x * 2.0) + 1.0))


def _gelu(x: Expr) -> Expr:
    tail = let(_erfc(let(unary("fabs", x) * math.sqrt(0.5))) * 0.5)
    return x * select(x < 0.0, tail, 1.0 - tail)


ACTIVATIONS = activations(relu=lambda x: most(0, x), gelu=_gelu, tanh=tanh, sigmoid=sigmoid)


@functools.cache
def _gate_polynomial(name: str) -> list[float]:
    """P such that the gate is 1/2 + x P(x^2), and is 0 and 1 at the ends. The fit evens out x times the error."""
    x = np.linspace(0, _GATE_REACH, 400)
    terms = x[:, None] ** (2 * np.arange(6) + 1)
    wanted, weights = np.append(_GATES[name](x[:-1]), 0.5), np.append(x[:-1] + 0.3, 1e6)
    return np.linalg.lstsq(terms * weights[:, None], wanted * weights)[0].tolist()


def rough_activation(name: str, x: Expr) -> Expr:
    """For a result that is about to be quantized. GELU is within 1e-3."""
    if name not in _GATES:
        return ACTIVATIONS[name](x)
    inner = let(least(real(_GATE_REACH), most(real(-_GATE_REACH), x)))
    return x * (inner * polynomial(_gate_polynomial(name), let(inner * inner)) + 0.5)
