import pytest

from covey.rewards.expressions import sanitize_formula


@pytest.mark.parametrize(
    "formula", ["-3*X**3*sin(X)/4 + C", "x*log(Abs(x)) - exp(10*x + 9)/10", "2*(9*x + 10)**(5/2)/45", "0.5*E**x*pi"]
)
def test_formulas_pass(formula):
    assert sanitize_formula(formula).replace(" ", "") == formula.replace(" ", "")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "exit()",
        "eval(chr(49))",
        "S(x)",
        "x.func",
        "sin",
        "sin(*x)",
        "sin(x)(x)",
        "sin(**x)",
        "(x for x in x)",
        "x if x else x",
        "'x'",
        "True",
        "1j",
        "x # comment",
        "factorial(99999999)",
        "9**9**9**9",
        "((9**99)**99)**99",
        "9**(1/0.000000001)",
        "exp(999999999*log(9))",
        "1e999",
        "(" * 900 + "x" + ")" * 900,
        "-" * 1999 + "x",
        "x+" * 1000 + "x",
    ],
    ids=lambda text: text[:24],
)
def test_everything_else_is_refused(text):
    assert sanitize_formula(text) is None
