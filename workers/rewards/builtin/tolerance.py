"""math-verify gets a relative tolerance here. Its own is absolute, so all small values would be equal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from math_verify import grader
from sympy import Expr, Float, Integer, MatrixExpr, Rational

_SIX_DIGITS = Rational(5, 10**6)
_SIX_PLACES = Rational(5, 10**7)
_SMALL = Rational(1, 10**4)  # Below this, six places hold too few digits to tell values apart.
_LARGE = 10**12  # From here on, a decimal of five digits or more is taken for a rounded measurement.
_WORKING_DIGITS = 70
_EXACT = Rational(1, 10**60)


@contextmanager
def relative_tolerance() -> Iterator[None]:
    """It replaces the one function through which numbers are compared, also within sets and equations.

    That ends with the block, as a user's reward in this process may call math-verify too.
    """
    with patch.object(grader, "sympy_numeric_eq", partial(_are_equal, grader.sympy_numeric_eq)):
        yield


def _are_equal(original: Callable[..., bool], a: Any, b: Any, *precisions: int) -> bool:
    are_scalars = all(isinstance(each, Expr) and not isinstance(each, MatrixExpr) for each in (a, b))
    if not are_scalars or all(grader.is_atomic_or_pct_atomic(each, Integer) for each in (a, b)):
        return original(a, b, *precisions)
    if variables := sorted(a.free_symbols | b.free_symbols, key=str):
        # Tiny coefficients that differ show at an arbitrary point.
        point = {variable: Rational(7 + 3 * place, 11) for place, variable in enumerate(variables)}
        return original(a, b, *precisions) and _are_close(a.subs(point), b.subs(point))
    # As math-verify has it for whole numbers, a percentage also equals its number without the sign.
    percents = [grader.get_pct_val(each) for each in (a, b)]
    if percents.count(None) == 1 and _are_close(percents[0] or a, percents[1] or b):
        return True
    return _are_close(a, b)


def _are_close(a: Expr, b: Expr) -> bool:
    decimals = {decimal: Rational(str(decimal)) for decimal in a.atoms(Float) | b.atoms(Float)}
    is_decimal = a.has(Float), b.has(Float)
    a, b = (grader.safe_sympy_doit(each.xreplace(decimals)) for each in (a, b))
    if a == b or (a.is_Rational and b.is_Rational and not decimals):
        return a == b
    gap, *sizes = (abs(each.evalf(_WORKING_DIGITS)) for each in (a - b, a, b))
    if not all(each.is_Number and each.is_finite for each in (gap, *sizes)):
        return False
    size = max(sizes)
    if not decimals:
        return bool(gap <= _EXACT * size)
    written = [each for each, chosen in zip((a, b), is_decimal, strict=True) if chosen and each.is_Rational]
    if size >= _LARGE and gap > _SIX_PLACES:
        return bool(gap <= _SIX_DIGITS * size) and any(_is_measurement(each, gap) for each in written)
    rounds_exact_value = not all(is_decimal) and any((each * 10**6).is_Integer for each in written)
    return bool(gap <= _SIX_PLACES and (gap <= _SIX_DIGITS * size or (rounds_exact_value and size >= _SMALL)))


def _is_measurement(value: Rational, gap: Expr) -> bool:
    """Says whether `value` has five significant digits or more, and `gap` is within its rounding."""
    digits = str(abs(int(value)))
    significant = digits.rstrip("0")
    return value.is_Integer and len(significant) >= 5 and 2 * gap <= 10 ** (len(digits) - len(significant))
