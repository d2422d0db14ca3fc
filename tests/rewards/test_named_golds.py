import pytest
from rewards.test_math import score, table

# A gold, then answers that are right.
RIGHT = table(r"""
    (x,y)=(5,8) ¦ (5, 8) ¦ x=5, y=8 ¦ y = 8 \text{ and } x = 5 ¦ (y,x)=(8,5) ¦ \left(5, 8\right)
    (5,8) ¦ (x,y)=(5,8) ¦ x=5, y=8
    x=5, y=8 ¦ (x,y)=(5,8) ¦ (5,8)
    (a_1,a_2,a_3)=(1,\frac12,9) ¦ (1, 0.5, 9) ¦ a_{1}=1, a_{2}=1/2, a_{3}=9
    (x,y)=(1,2),(3,4) ¦ (3,4), (1,2)
    (x,y)=(1,2) \text{ or } (x,y)=(3,4) ¦ (3,4), (1,2)
    (x,y)\in\{(1,2),(3,4)\} ¦ (3,4), (1,2)
    V_{1}:V_{2}=4:9 ¦ 4:9 ¦ V_1 : V_2 = 4 : 9
    a:b:c=1:2:3 ¦ 1:2:3
    AM:MB=2:1 ¦ 2 : 1
    \frac{S_1}{S_2}=\frac{4}{9} ¦ 4/9
    S_{\triangle A_{1}BC}=12 ¦ 12
    |AB|=5 ¦ 5
    [ABC]=5 ¦ 5
    A_1B_1=5 ¦ 5
    \overrightarrow{AB}=(1,2) ¦ (1,2)
    m\angle ABC=30^\circ ¦ 30
    \angle A_1BC=30^\circ ¦ 30
    \cos A=\frac35 ¦ 0.6
    \tan\alpha=2 ¦ 2
    f(2)=7 ¦ 7
    f'(x)=2x ¦ 2x
    f^{-1}(x)=x-1 ¦ x-1
    P(X=1)=0.3 ¦ 3/10
    f(1)=2, f(2)=3 ¦ 2, 3 ¦ f(2)=3, f(1)=2
    x\in[1,2) ¦ [1,2)
    x\approx3.14 ¦ 3.14
    A(1,2) ¦ (1,2)
""")
WRONG = table(r"""
    (x,y)=(5,8) ¦ (8,5) ¦ 5 ¦ 8 ¦ (5,8,1) ¦ (5,8] ¦ x=8, y=5 ¦ y=5, x=8 ¦ (y,x)=(5,8) ¦ x=5 \text{ or } y=8 ¦ x=5
    (5,8) ¦ y=5, x=8 ¦ x=5, x=8 ¦ x_1=5, x_2=8 ¦ x=8, y=5
    [5,8] ¦ a=5, b=8
    (x,y)=(1,2),(3,4) ¦ (1,2) ¦ (2,1), (3,4)
    V_{1}:V_{2}=4:9 ¦ 9:4 ¦ 4 ¦ 9 ¦ V_2:V_1=4:9
    a:b:c=1:2:3 ¦ 1:2 ¦ 3:2:1
    f(2)=7 ¦ 2 ¦ f(3)=7
    f(1)=2, f(2)=3 ¦ 3, 2 ¦ 3
    x\in[1,2) ¦ [1,2] ¦ 1
    A(1,2) ¦ (2,1) ¦ B(1,2)
    x^2=4 ¦ 4
    2x=6 ¦ 6
    x(x-1)=0 ¦ 0
    (x-1)(y-2)=0 ¦ 0
    \frac{x^2}{4}+y^2=1 ¦ 1
""")


@pytest.mark.parametrize(
    ("gold", "answer", "expected"),
    [(gold, answer, mark) for rows, mark in ((RIGHT, 1), (WRONG, 0)) for gold, *answers in rows for answer in answers],
)
def test_a_gold_that_names_its_value(gold, answer, expected):
    assert score(rf"So $\boxed{{{answer}}}$.", gold) == expected


@pytest.mark.parametrize("gold", ["f(2) = 7", r"x \approx 7"])
def test_a_name_does_not_let_the_question_pass_for_its_answer(gold):
    assert score(r"\boxed{84/12}", gold, prompt="What is 84/12?") == 0
