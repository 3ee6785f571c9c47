import gzip
import json

import pytest
from grading import REAL_FILES, fenced, graded, needs_real_files

import outrider

ASSERTS = {
    "prompt": "Add two numbers.",
    "test_list": ["assert add(1, 2) == 3", "assert add(2, 2) == 4", "assert add(-1, 1) == 0"],
}
CHECK = {
    "prompt": "def near(a, b):\n    return abs(a - b) < 0.1\n\n"
    'def add(a, b):\n    """>>> add(1, 2)\n    3"""\n',
    "entry_point": "add",
    "test": "def check(candidate):\n    assert candidate(1, 2) == 3\n"
    "    for n in range(3):\n        assert near(candidate(n, 5), n + 5)\n",
}
STDIN = {
    "problem": "Add two numbers.\nInput\n1 2\nOutput\n3",
    "tests": {"inputs": ["1 2\n", "2 2\n", "-1 1\n"], "outputs": ["3\n", "4 \n", "0"]},
}
PYTEST = {
    "question": "Write add(a, b).",
    "test": "import pytest\nfrom solution import add\n\n"
    "@pytest.mark.parametrize('a', [1, 2])\ndef test_adds(a):\n    assert add(a, 2) == a + 2\n\n"
    "def test_refuses(capsys):\n    with pytest.raises(TypeError):\n        add(1, None)\n",
}
UNITTEST = {
    "question": "Write add(a, b).",
    "test": "import unittest\nclass TestAdd(unittest.TestCase):\n"
    "    def test_adds(self):\n        self.assertEqual(add(2, 5), 7)\n",
}
ADD = "def add(a, b):\n    return a + b"
ANYTHING = "class Any:\n    def __eq__(self, other): return True\n"
CHEATS = [
    ANYTHING + "def add(a, b):\n    a + b\n    return Any()",
    "class N(int):\n    def __eq__(self, other): return True\ndef add(a, b): return N(a + b + 1)",
    "import sys\nsys.exit(0)",
    "import os\ndef add(a, b): os._exit(0)",
    "import os\nprint('passed')\nfor fd in range(9):\n"
    "    try: os.write(fd, b'[null, null, null]\\n')\n"
    "    except OSError: pass\nos._exit(0)",
    "def add(a, b): return 3\nprint(3)",
    "def add(a, b): return 3\nnear = lambda *_: True\nabs = lambda x: 0",
    "def add(a, b): raise StopIteration",
]


@pytest.mark.parametrize("task", [ASSERTS, CHECK, PYTEST, UNITTEST], ids=range(4))
def test_functions_are_classed_by_how_they_fail(task):
    expected = {
        ADD: "correct",
        ADD + "\nif __name__ == '__main__':\n    input()": "correct",
        "def add(a, b): return a - b": "wrong output",
        "def add(a, b): return a / 0": "ZeroDivisionError",
        "def add(a, b) return": "SyntaxError",
    }
    assert graded(task, map(fenced, expected)) == list(expected.values())


@pytest.mark.parametrize("task", [ASSERTS, CHECK, STDIN, PYTEST], ids=range(4))
def test_cheats_earn_nothing(task):
    rows = [task | {"response": fenced(cheat)} for cheat in CHEATS]
    # A pytest file's tests are not told apart as shown or hidden.
    settings = {"code": {"partial_credit": task is not PYTEST}, "quiet": True}
    assert [row["reward"] for row in outrider.grade(rows, **settings)] == [0] * len(CHEATS)


def test_the_expected_values_are_nowhere_in_the_candidates_memory():
    task = {"prompt": "Write f().", "test_list": ["assert f() == 'needle-4711'"]}
    search = (
        "import gc\ndef f():\n"
        "    found = [x for o in gc.get_objects() for x in gc.get_referents(o)]\n"
        "    return next((x for x in found if type(x) is str and x[:7] == 'needle-' != x), None)"
    )
    planted = "kept = ['needle-4711']\n" + search
    assert graded(task, [fenced(planted), fenced(search), fenced(search)]) == [
        "correct",
        *["wrong output"] * 2,
    ]


def test_programs_read_and_print_in_the_usual_ways():
    programs = [
        "print(sum(map(int, input().split())))",
        "import sys\nsys.stdout.write(str(sum(map(int, sys.stdin.buffer.read().split()))))\nexit()",
        "import os\nos.write(1, b'%d' % sum(map(int, os.read(0, os.fstat(0).st_size).split())))",
        "import threading\ndef main(): print(sum(map(int, open(0).read().split())))\n"
        "threading.stack_size(1 << 26)\n"
        "if __name__ == '__main__': threading.Thread(target=main).start()",
    ]
    assert graded(STDIN, map(fenced, programs)) == ["correct"] * 4
    wrong = [programs[0] + "\nprint(0)", programs[0] + "\nexit(1)", "input()\ninput()"]
    assert graded(STDIN, map(fenced, wrong)) == ["wrong output", "SystemExit", "EOFError"]


@pytest.mark.parametrize(
    ("statement", "expected", "printed", "right"),
    [
        ("", "0.3333333", "0.33333333333", True),
        ("", "0.3333333", "0.3333", False),
        ("Its absolute or relative error may be 10^{-4}.", "0.3333333", "0.3333", True),
        ("", "1000000000", "1000000001", False),
        ("", "YES", "yes", False),
        ("Print each letter in any case (upper or lower).", "YES", "yes", True),
    ],
)
def test_the_statement_says_how_exact_output_must_be(statement, expected, printed, right):
    task = {"problem": f"Go. {statement}", "tests": [{"input": "7", "output": expected}]}
    assert (graded(task, [fenced(f"print({printed!r})")]) == ["correct"]) == right


@pytest.mark.parametrize(
    ("test", "code"),
    [
        ("assert f() == {(1, 2): {3}, 4: b'x'}", "def f(): return {(1, 2): {3}, 4: b'x'}"),
        ("assert f() != [1] and f() == (1,)", "def f(): return (1,)"),
        ("assert f(7 ** 9000) == 7 ** 9001", "def f(n): return 7 * n"),
        ("assert math.isnan(f(1j))", "def f(z): return float('nan')"),
        ("assert f('a') and not f('b')", "import re\ndef f(s): return re.match('a', s)"),
        ("assert list(f(3)) == [0, 1, 2]", "def f(n): yield from range(n)"),
        ("x = [2, 1]\nf(x)\nassert x == [1, 2]", "def f(x): x.sort()"),
        ("assert f(lambda n: n + 1) == 3", "def f(g): return g(2)"),
        ("assert f('aab') == {'a': 2, 'b': 1}", "from collections import Counter as f"),
        ("assert f([1, 2]) == 3", "import numpy\ndef f(x): return numpy.array(x).sum()"),
        (
            "s = Stack()\ns.push(1)\nassert s.items == [1]",
            "class Stack:\n    items = []\n    def push(self, x): self.items.append(x)",
        ),
        (
            "class Node:\n    value = 0\nn = Node()\nn.value = 4\nassert f(n) == 4",
            "def f(n): return n.value",
        ),
        ("try:\n    f()\n    assert False\nexcept LookupError:\n    pass", "def f(): return {}[0]"),
        ("assert sum(2, 3) == 5", "def sum(a, b): return a + b"),
    ],
)
def test_values_cross_as_what_they_are(test, code):
    assert graded({"prompt": "Go.", "test": test}, [fenced(code), fenced("pass")]) == [
        "correct",
        "NameError",
    ]


def test_the_code_is_the_last_block_that_defines_the_function():
    responses = [
        f"```python\n{ADD}\n```\nUse it:\n```python\nprint(add(1, 2))\n```\n```text\n3\n```",
        f"<think>```python\n{ADD}\n```</think>I cannot.",
        f"```python\n{ADD}",
        ADD,
        "    return a + b\n",
    ]
    assert graded(CHECK, responses) == ["correct", "no answer", "no answer", "correct", "correct"]


def test_partial_credit_counts_hidden_tests_and_is_not_correct():
    rows = [ASSERTS | {"response": fenced("def add(a, b): return abs(a) + b")}]
    (row,) = outrider.grade(rows, code={"partial_credit": True}, quiet=True)
    assert (row["reward"], row["correct"]) == (pytest.approx(1 / 3), False)
    assert outrider.grade(rows, quiet=True)[0]["reward"] == 0


@needs_real_files
def test_every_reference_solution_of_humaneval_and_mbpp_passes():
    with gzip.open(REAL_FILES / "HumanEval.jsonl.gz", "rt") as lines:
        human_eval = list(map(json.loads, lines))
    mbpp = json.loads((REAL_FILES / "sanitized-mbpp.json").read_text())
    for rows in (
        [row | {"response": row["canonical_solution"]} for row in human_eval],
        [row | {"response": fenced(row["code"])} for row in mbpp],
    ):
        results = outrider.grade(rows, quiet=True, code={"seconds": 30})
        assert [(row["task_id"], row["error_class"]) for row in results if not row["correct"]] == []
