"""A tool is a typed function. The model reads its name, its types and its docstring."""

import ast
import operator
from fractions import Fraction

OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


def calculator(expression: str) -> str:
    """Works out an arithmetic expression.

    Args:
        expression: Numbers, brackets and + - * /, such as (12 + 30) * 7.
    """
    result = value(ast.parse(expression.strip(), mode="eval").body)
    return str(result if result.denominator == 1 else float(result))


def value(node: ast.expr) -> Fraction:
    """Never `eval`: the model writes this text. What is raised here, the model gets to read."""
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value(left), value(right))
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value(operand))
    raise ValueError("only numbers, brackets and + - * / are allowed")
