import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import SpecError
from autotune.spec.expr import Expr


@pytest.mark.parametrize(
    ("text", "python"),
    [
        ("a / b + a // b - a % b", lambda a, b: a / b + a // b - a % b),
        ("-a // b * (-a % b)", lambda a, b: -a // b * (-a % b)),
        (
            "(a & b | a ^ 5) + (a >> 2) + (1 << b % 9)",
            lambda a, b: (a & b | a ^ 5) + (a >> 2) + (1 << b % 9),
        ),
        ("1 < b <= a and not a == 7 || b > 50", lambda a, b: (1 < b <= a and a != 7) or b > 50),
        (
            "(a > 3) + (b in [1, 2]) + (b not in (2, 4))",
            lambda a, b: (a > 3) + (b in [1, 2]) + (b not in (2, 4)),
        ),
        ("b / a if a else cdiv(7, b)", lambda a, b: b / a if a else math.ceil(7 / b)),
        (
            "min(a, b, 9) + max(a, 2) + roundup(a, b)",
            lambda a, b: min(a, b, 9) + max(a, 2) + -(-a // b) * b,
        ),
    ],
)
@given(a=st.integers(0, 10**9), b=st.integers(1, 100))
def test_it_agrees_with_python_on_values_and_columns(text, python, a, b):
    expression = Expr(text, "ab", "here")
    assert expression({"a": float(a), "b": float(b)}) == python(a, b)
    assert expression({"a": np.full(2, float(a)), "b": float(b)}).tolist() == [python(a, b)] * 2


@pytest.mark.parametrize(
    "text",
    [
        "__import__('os')",
        "a.real",
        "[a][0]",
        "lambda: 1",
        "a = 1",
        "a +",
        "c",
        "",
        "9" * 400,
        "-" * 1999 + "a",
        "cdiv(a)",
        "a is a",
        "a in a",
        None,
    ],
)
def test_anything_else_is_refused(text):
    with pytest.raises(SpecError, match=r"^here: "):
        Expr(text, "a", "here")


def test_a_huge_power_is_infinite_and_words_are_not_numbers():
    assert Expr("9 ** 9 ** 9 ** 9", (), "")({}) == math.inf
    with pytest.raises(SpecError, match="word"):
        Expr("a * 2", "a", "")({"a": "word"})
