import math
import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune.errors import SpecError
from autotune.spec.expr import Expr, truth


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


@pytest.mark.parametrize("seed", range(4))
def test_the_short_cut_for_single_numbers_changes_no_result(seed):
    rng, taken = random.Random(seed), 0
    texts = [random_expression(rng, 2) for _ in range(150)]
    texts += ["W + W", "n * W", "min(W, W)", "max(n)", "1 / n", "7 // n", "7 % n", "roundup(9, n)"]
    for text in texts:
        often, values = Expr(text, "nW", ""), [5.0, 0.0, 1e300, math.inf, math.nan, -7.0, 0.5]
        for n in [1.0, 2.0, 3.0, *values]:
            results = []
            for expression in often, Expr(text, "nW", ""):
                try:
                    results.append(expression({"n": n, "W": WORDS[int(n > 2) + 2 * (n < 1)]}))
                except SpecError:
                    results.append("refused")
            np.testing.assert_equal(*(r if isinstance(r, str) else r + 0.0 for r in results), text)
        taken += often._shortcut is not None
    assert taken > 40


WORDS = ("", "auto", "a && b", "x  y")


def random_expression(rng, depth=3):
    """Over a whole number `n` and a word `W`. It never divides by zero."""
    if not depth:
        return rng.choice(["n", "n", "(n % 3)", "0", "1", "7", "0.1", "2.5"])
    a, b, c = (random_expression(rng, depth - 1) for _ in range(3))
    word = repr(rng.choice(WORDS))
    forms = [
        *(f"{a} {op} {b}" for op in ("+", "-", "*", "and", "or", "<", "==", "!=")),
        *(f"{a} {op} ({b} or 4)" for op in ("/", "//", "%")),
        *(f"floor({a}) {op} ceil({b})" for op in "&|^"),
        *(f"not {a}", f"-{a}", f"~floor({a})", f"(n % 11) ** {rng.randrange(5)}"),
        *(f"{a} if {b} else {c}", f"{a} < {b} <= {c}", f"{a} in [{b}, {c}]", f"min({a}, {b})"),
        *(f"{a} if W else {b}", f"({a} and W or {word}) == {word}", f"W < {word}", "not W"),
    ]
    return f"({rng.choice(forms)})"


def test_random_expressions_mean_what_they_do_in_python():
    rng = random.Random(0)
    rows = [{"n": n, "W": word} for n in (0, 1, 6, 35) for word in WORDS]
    columns = {
        "n": np.array([row["n"] for row in rows], float),
        "W": np.array([row["W"] for row in rows], object),
    }
    for text in (f"n * 0 + {random_expression(rng)}" for _ in range(200)):
        expression = Expr(text, "nW", "here")
        want = [eval(text, {"floor": math.floor, "ceil": math.ceil}, row) for row in rows]
        assert [expression(row | {"n": float(row["n"])}) for row in rows] == want, text
        assert expression(columns).tolist() == want, text


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("64 // (4 or 1)", 16),
        ("1 // 0.1", 9),
        ("2 ** 60 % 7", 1),
        ("null or 64", 64),
        ("not null", 1),
        ("not (null and 1)", 1),
        ("not null % 4", 0),
        ("null & 3 == 0", 0),
        ("9 ** 999 & 1 or 5", 5),
        ("'' or 'a  || b'", "a  || b"),
    ],
)
def test_logic_gives_an_operand_and_null_is_false(text, want):
    assert Expr(text, ["null"], "here")({"null": math.nan}) == want


def test_a_short_circuit_guards_a_param_of_words_and_numbers():
    values = ["auto", 0.0, 8.0]
    expression = Expr("W == 'auto' or 16 / W < 4 and W", "W", "here")
    assert [expression({"W": value}) for value in values] == [1, 0, 8]
    assert expression({"W": np.array(values, object)}).tolist() == [1, 0, 8]
    assert truth(np.array([*values, "", math.nan], object)).tolist() == [1, 0, 1, 0, 0]
    assert truth("auto") and not truth("")


def test_the_hashed_text_is_blind_to_spacing_even_in_words():
    assert Expr("(a)&&'x  ||y'", "a", "").canonical == "a and 'x  or y'"
