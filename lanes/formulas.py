"""The expressions of derived series. They are parsed into a tree of arithmetic, and never run as Python."""

import ast
import graphlib
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lanes.limits import SYMBOL_BYTES_MAX
from lanes.names import split_series

type _Step = Callable[[Sequence[float]], float]

LENGTH_MAX = 4_000
_READS = ("mid", "price", "bid", "ask")
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv, ast.Pow: math.pow,
    ast.USub: operator.neg, ast.UAdd: operator.pos,
}  # fmt: skip
_FUNCTIONS: dict[str, Callable[..., float]] = {"abs": abs, "sqrt": math.sqrt, "log": math.log, "exp": math.exp}
_CHOICES: dict[str, Callable[..., float]] = {"min": min, "max": max}
_BARE = re.compile(rf"""\b({"|".join(_READS)})\(\s*([^()'",]+?)\s*\)""")
_DEPTH_MAX = 200


class Input(NamedTuple):
    function: str
    series: str
    point: str | None = None


@dataclass(frozen=True, slots=True)
class Formula:
    """With no `max_age_ns`, each input is stale after its own class's."""

    series: str
    inputs: list[Input]
    step: _Step
    max_age_ns: int | None

    def evaluate(self, values: Sequence[float]) -> float:
        try:
            return self.step(values)
        except ArithmeticError, ValueError:
            return math.nan


def _build(node: ast.expr, inputs: list[Input], depth: int) -> _Step:
    def apply(function: Callable[..., float], *nodes: ast.expr) -> _Step:
        steps = [_build(inner, inputs, depth + 1) for inner in nodes]
        return lambda values: function(*[step(values) for step in steps])

    if depth > _DEPTH_MAX:
        raise ValueError(f"it nests deeper than {_DEPTH_MAX} steps")
    match node:
        case ast.Constant(value=int() | float() as number) if abs(number) < 1e308:
            return lambda _: float(number)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return apply(_OPERATORS[type(op)], left, right)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return apply(_OPERATORS[type(op)], operand)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            return apply(_FUNCTIONS[name], argument)
        case ast.Call(ast.Name(name), [_, _, *_] as arguments, []) if name in _CHOICES:
            return apply(_CHOICES[name], *arguments)
        case ast.Call(ast.Name(name), [_] | [_, _] as arguments, []) if name in _READS:
            texts = [one.value for one in arguments if isinstance(one, ast.Constant) and isinstance(one.value, str)]
            if len(texts) == len(arguments):
                split_series(texts[0])
                inputs.append(Input(name, *texts))
                return operator.itemgetter(len(inputs) - 1)
    raise ValueError(
        f"{ast.unparse(node)[:60]} is not allowed. Use numbers, + - * / **, {', '.join([*_FUNCTIONS, *_CHOICES])}, "
        f"and {', '.join(_READS)} of a series, as in mid(ebs:EUR/USD)"
    )


def parse(series: str, text: str, max_age_ns: int | None) -> Formula:
    if len(text) > LENGTH_MAX:
        raise ValueError(f"it is longer than {LENGTH_MAX:,} characters")
    if len(split_series(series)[1].encode()) > SYMBOL_BYTES_MAX or "\0" in series:
        raise ValueError(f"a symbol has at most {SYMBOL_BYTES_MAX} bytes, and no NUL")
    quoted = _BARE.sub(lambda match: f"{match[1]}({match[2]!r})", text)
    try:
        step = _build(ast.parse(f"({quoted}\n)", mode="eval").body, inputs := list[Input](), 0)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"it is not arithmetic: {getattr(error, 'msg', 'it nests too deeply')}") from None
    if not inputs:
        raise ValueError("it uses no series, so it would never tick")
    return Formula(series, inputs, step, max_age_ns)


def check_cycles(formulas: Sequence[Formula]) -> None:
    try:
        graphlib.TopologicalSorter({one.series: [used.series for used in one.inputs] for one in formulas}).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"these depend on each other: {' → '.join(error.args[1])}") from None
