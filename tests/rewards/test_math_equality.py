"""The rules of docs/math.md, and that no one change to a right answer leaves it right."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from math_changes import changes

from outrider.rewards.algebra import equivalent
from outrider.rewards.math_answers import MathVerifier
from outrider.rewards.verifier import Attempt
from outrider.types import Completion, Problem


def rows(name):
    return list(map(json.loads, Path(__file__).with_name(name).read_text().splitlines()))


# Written for this project, and model-labelled.
CASES = [
    row
    for name in ("math_answers_120", "math_false_accepts", "math_false_rejects")
    for row in rows(f"{name}.jsonl")
]
EQUAL = r"""
7 \text{ L} | 7000 \text{ mL}
2 hours 15 minutes | 135 \text{ min}
63^{\circ} 45^{\prime} | 63.75^\circ
180^\circ | \pi \text{ radians}
\$5 | 500 \text{ cents}
\$5 | 5 \text{ dollars}
\$1,250 | 1250
-\$5 | -5
\$12 per hour | 12 \text{ dollars/hour}
70 miles per hour | 70 \text{ mph}
9.8 \mathrm{~m} / \mathrm{s}^{2} | 9.8 \text{ meters per second squared}
5 \frac{\text{m}}{\text{s}} | 5\,\mathrm{m\,s^{-1}}
864 \mbox{ inches}^2 | 864 \text{ sq. in.}
14 m | 14 \text{ meters}
$14$ m | 14
12cm | 12
12平方厘米 | 12 \text{ cm}^2
3千米 | 3000米
60千米/小时 | 60 \text{ km/h}
2亿元 | 200000000
1小时30分钟 | 90分钟
40^\circ F | 40 \text{ degrees Fahrenheit}
18 | 18 \text{ apples}
18 | 18 \text{ eggs per day}
18 | 18 \text{ square units}
3 boxes | 3 \text{ box}
52_8 | 52
4:30 pm | 16:30
1:2:3 | 2:4:6
100,200 | 200, 100
10,\!080 | 10080
x=2, y=7 | y=7, x=2
x=2, y=7 | (2, 7)
x=2, y=7 | (x, y) = (2, 7)
1, 2, and 3 | 3, 2, 1
\{1\pm\sqrt{5},-2\} | -2, 1-\sqrt5, 1+\sqrt5
x \in [-2,7] | [-2, 7]
x \in \{1, 2\} | x=1 \text{ or } x=2
x \neq -2, 5 | (-\infty,-2)\cup(-2,5)\cup(5,\infty)
\{x \mid x \geq 0 \text{ and } x \neq 1\} | [0,1)\cup(1,\infty)
(-\infty, \infty) | \mathbb{R}
(-\infty, 1) \cup (1, \infty) | \mathbb{R} \setminus \{1\}
No solution | \emptyset
\begin{pmatrix} 1 \\ 2 \end{pmatrix} | (1, 2)
\log_2 (xy) | \log_2 x + \log_2 y
\frac{1}{2} | \sin 30^\circ
\sin 2x | 2\sin x\cos x
\arctan x | \tan^{-1}(x)
1+\sqrt2 | \sqrt{3+2\sqrt2}
-2 | \sqrt[3]{-8}
2i | \sqrt{-4}
x^2+1 | x²+1
\theta + \pi | π+θ
\pi | \pi \approx 3.14
x \approx 1.31 | 1.31
y = 2x + 3 | 2x + 3
y = x^2 | f(x) = x^2
y > 2x | 2x - y < 0
10 | \binom{5}{2}
100000 | 1e5
0.00001 | 1e-5
2e-1 | -1+2e
\frac{cb}{dm} | \frac{bc}{md}
max at $x=1/2$ | \text{Max at } x=0.5
\sum_{n=0}^{\infty} x^{n} | \sum_{n=0}^\infty x^n
0.3333333333 | 3^{-1}
30^\circ | \frac{\pi}{6}
3 | 3 \text{ times}
70000 | \$70,000 \text{ profit}
12 | 12个苹果
ACD | \text{ACD}
2 m g | 2mg
\frac{7}{2} | 3\frac{1}{2}, 3.5
Yes | \text{Yes.}
Amy | \text{amy}
x = 3 | 3 = x
1/3 | 0.\dot{3}
20 | 20 \text{ J/(kg K)}
2abcd | 2dcba
"""
UNEQUAL = r"""
7 \text{ mL} | 7 \text{ ML}
5 \text{ cm} | 5 \text{ apples}
5 \text{ apples} | 5 \text{ pears}
\$5 | 5 \text{ cents}
\$5 | €5
5元 | 5角
5米 | 5平方米
5 | 5以上
5 | 5 \text{ is wrong}
5 | 5 \text{ thousandths}
5 | 5 \text{ millions}
5 | 5k
5 | 5, 5.1
5 | x=5, y=5
5 | \text{not}: 5
2e-1 | 2e-2
5 | 5个以上
2 | 2abcd
2 | 2 \mathrm{pq}
12 | 15-3 \mathrm{m}
\sin 30 | \sin 30^\circ
5 | 5 m
5 | 5 \text{ pi}
5 | 5!
5 | 5, 5
5 | 5 \text{ and a half}
5 | 2 + 3 \text{ million}
12\% increase | 12\%
18 | 18.4 \approx 18
3.15 | \pi \approx 3.15
x=5 | 2x=10
x>2 | 2x>4
6 | x(x-5)=6
x<1 \text{ or } x>2 | x<1 \text{ and } x>2
x=2, y=7 | x=2 \text{ or } y=7
x=2, y=7 | 7, 2
12 goats and 7 ducks | 7, 12
(3, 1) \cup (4, 5) | (4, 5)
(1, 2) | \{1, 2\}
(1, 2) | 1, 2
(1, 2), (3, 4) | (1, 2) \cup (3, 4)
(1,234) | 1234
(1)(4) | 4
①④ | 14
ABC | BAC
Yes, No | No, Yes
R | r
x | \sqrt{x^2}
\ln\vert x\vert | \ln x
2^{400}+\sqrt2 | 2^{400}+\sqrt3
e^{100x}+1 | e^{100x}+2
\sqrt2 | 1.4142135623730951
\frac{1}{0} | \frac{2}{0}
4:20 | \frac{1}{5}
4:30 pm | 4:30
y > 2x | 2x - y > 0
\sum_{n=0}^{\infty} x^n | \sum_{n=1}^{\infty} x^n
"""


def pairs(table):
    return [line.split(" | ") for line in table.strip().splitlines()]


@pytest.fixture(scope="module")
def is_correct():
    verifier = MathVerifier()

    def grade(reference, response):
        problem = Problem("", reference, np.empty(0))
        (grade,) = verifier.grade([Attempt(problem, Completion(None, None, None, True), response)])
        assert grade.verdict.outcome != "timed_out"
        return grade.verdict.correct

    yield grade
    verifier.close()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_answers_of_the_kinds_in_real_files(is_correct, case):
    assert is_correct(case["answer"], case["response"]) == case.get("expected", True)


@pytest.mark.parametrize(("reference", "answer"), pairs(EQUAL))
def test_equal_answers(reference, answer):
    assert equivalent(reference, answer)


@pytest.mark.parametrize(("reference", "answer"), pairs(UNEQUAL))
def test_unequal_answers(reference, answer):
    assert not equivalent(reference, answer)


def test_one_change_to_a_right_answer_makes_it_wrong(is_correct):
    references = {case["answer"] for case in CASES} | {pair[0] for pair in pairs(EQUAL)}
    kinds, accepted = set(), []
    for reference in sorted(references):
        assert is_correct(reference, f"\\boxed{{{reference}}}"), reference
        for kind, changed in changes(reference, seed=0):
            kinds.add(kind)
            if is_correct(reference, f"\\boxed{{{changed}}}"):
                accepted.append((reference, changed))
    assert accepted == []
    assert kinds == {"digit", "sign", "unit", "variable", "order", "bracket"}


def test_numbers_and_algebra_do_not_load_the_unit_library():
    program = (
        "import sys; from outrider.rewards.math_answers import MathVerifier;"
        "assert MathVerifier().compare('1,250', '1250.0') is True;"
        "assert 'sympy' not in sys.modules;"
        "from outrider.rewards.algebra import equivalent;"
        "assert equivalent('x/2', '0.5x') and 'pint' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
