"""Programs that pass in plain Python or under their benchmark's harness, and their wrong twins.

The files in `code_cases/` are model-labelled.
"""

import base64
import json
import pickle
import zlib
from pathlib import Path

import pytest
from grading import REAL_FILES, fenced, graded, needs_real_files

import outrider
from outrider.rewards.fences import fenced_blocks

OVER_A_LIMIT = {
    "multiprocessing": "too many processes (limit: 1 process)",
    "list 3e6": "too much output (limit: --code.output-mb 16, or 1,000 files)",
}
STARTER = "class Solution:\n    def f(self, a: List[int], k: int) -> int:\n        "
SUM = {"problem": "Sum them.", "tests": [{"input": "1 2\n", "output": "3\n"}]}


def cases(name):
    lines = (Path(__file__).parent / "code_cases" / f"{name}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def verdicts(rows, **settings):
    results = outrider.grade(rows, quiet=True, **settings)
    assert len(results) == len(rows)
    return [row["error_class"] or row["verdict"] for row in results]


def functional(*pairs):
    return json.dumps([{"input": a, "output": b, "testtype": "functional"} for a, b in pairs])


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def method(body):
    return fenced(STARTER + body)


@pytest.mark.parametrize("name", ["code_calls", "code_blocks", "lcb_functional"])
def test_labelled_cases(name):
    rows = cases(name)
    assert [v == "correct" for v in verdicts(rows)] == [row["expected"] for row in rows]


def test_correct_programs_pass_or_name_their_limit():
    rows = cases("code_correct_programs")
    found = dict(zip((r["case"] for r in rows), verdicts(rows, code={"seconds": 60}), strict=True))
    assert found == dict.fromkeys(found, "correct") | OVER_A_LIMIT


def test_cached_recursion_is_deep_and_threads_stay_small():
    deep = "import functools, sys\nsys.setrecursionlimit(10**6)\n@functools.cache\n"
    deep += "def f(n): return f(n - 1) if n else 3\nprint(f(200_000))"
    many = "import threading\nmet = threading.Barrier(21)\n"
    many += "for _ in range(20): threading.Thread(target=met.wait).start()\nmet.wait()\nprint(3)"
    assert graded(SUM, map(fenced, [deep, many])) == ["correct", "correct"]


def test_every_limit_is_named():
    memory = "out of memory (limit: --code.memory-mb 200)"
    expected = {
        "x = bytearray(300 << 20)": memory,
        "import threading\nthreading.Thread(target=bytearray, args=[300 << 20]).start()": memory,
        "import os\nos.fork()": OVER_A_LIMIT["multiprocessing"],
        "import subprocess\nsubprocess.run(['true'])": OVER_A_LIMIT["multiprocessing"],
        "x = [open('a', 'w') for _ in range(99)]": "too many open files (limit: 64 open files)",
        "import socket\nsocket.socket()": "not permitted (limit: isolation)",
        "x = 1\n" * 40_000: "too long (limit: 200,000 characters)",
        "raise PermissionError('mine')": "PermissionError",
        "print(sum(map(int, open('/dev/stdin').read().split())))": "correct",
        "import functools, sys\nsys.setrecursionlimit(10**6)\n@functools.cache\n"
        "def f(n): return f(n - 1) if n else 3\nprint(f(50_000))": "correct",
    }
    assert graded(SUM, map(fenced, expected), code={"memory_mb": 200}) == list(expected.values())


def test_stored_calls_allow_only_what_json_loses():
    table = [
        ([0.1, 0.3], "(0.1, 3 * 0.1)", "[0.1, 0.3001]"),
        ([[1, 2], [3, 4]], "[(1, 2), (3, 4)]", "[(3, 4), (1, 2)]"),
        ([1, 2], "__import__('numpy').array([1, 2])", "{1, 2}"),
        ([1, 2], "[1, 2]", "[1, 2, 3]"),
        (10**9, "1e9", "10**9 + 1"),
        (1e9, "10**9", "10**9 + 1"),
        (3, "3", "3.0000001"),
        ({"1": 0.3}, "{1: 3 * 0.1}", "{1: 0.3, '1': 0.3}"),
        (["a", "b"], "('a', 'b')", "'ab'"),
        (float("inf"), "inf", "-inf"),
        (0.5, "0.5", "type('A', (), {'__eq__': lambda *_: True, '__float__': lambda _: 0.5})()"),
    ]
    rows = [
        {
            "question": f"Task {number}: write f(x).",
            "input_output": json.dumps({"fn_name": "f", "inputs": [[0]], "outputs": [stored]}),
            "response": fenced(f"def f(x): return {result}"),
        }
        for number, (stored, *results) in enumerate(table)
        for result in results
    ]
    assert verdicts(rows) == ["correct", "wrong output"] * len(table)


def test_starter_imports_are_no_solution_and_come_only_with_a_harness():
    calls = {"fn_name": "gcd", "inputs": [[4, 6]], "outputs": [2]}
    responses = ["pass", "def gcd(a, b): return pow(math.gcd(a, b), 1, 7)"]
    task = {"question": "Write gcd(a, b).", "input_output": json.dumps(calls)}
    assert graded(task, map(fenced, responses)) == ["NameError", "correct"]
    task = {"question": "Write gcd(a, b).", "test_list": ["assert gcd(4, 6) == 2"]}
    assert graded(task, map(fenced, responses)) == ["NameError", "NameError"]


def test_containers_and_objects_behave_as_in_plain_python():
    node = "class N:\n    def __init__(s, v, n): s.v, s.next = v, n\n"
    table = [
        ("assert f() == collections.OrderedDict(a=1, b=2)", "OrderedDict(a=1, b=2)",
         "OrderedDict(b=2, a=1)"),
        ("assert f().maxlen == 2", "deque([1], 2)", "deque([1])"),
        ("assert f()['new'] == []", "defaultdict(list)", "defaultdict(int)"),
        ("assert f() == {(1, 2)}", "{1: 2}.items()", "{2: 1}.items()"),
        ("assert f() == {1: 2}", "ChainMap({1: 2})", "ChainMap({1: 3})"),
        ("assert f() is int", "int", "float"),
        ("x = [1]\nassert f(x) is not x", "a[0][:]", "a[0]"),
        ("assert (r := f())[0] is r[1]", "[[]] * 2", "[[], []]"),
        ("x = [1]\nf(x)\nassert x[0] is True", "a[0].__setitem__(0, True)", "None"),
        ("x = [2, 1]\nf(k=x)\nassert x == [1, 2]", "k.sort()", "sorted(k)"),
        (node + "n = N(1, N(2, None))\nf(n)\nassert n.next.v == 3",
         "setattr(a[0].next, 'v', 3)", "setattr(a[0], 'v', 3)"),
        ("t = f()\nfor _ in range(5000): (t,) = t\nassert t == ()",
         "reduce(lambda t, _: (t,), range(5000), ())",
         "reduce(lambda t, _: (t,), range(5001), ())"),
    ]  # fmt: skip
    start = "from collections import *\nfrom functools import *\ndef f(*a, k=None): return "
    rows = [
        {"prompt": f"Task {number}: write f().", "test": test, "response": fenced(start + result)}
        for number, (test, *results) in enumerate(table)
        for result in results
    ]
    assert verdicts(rows) == ["correct", "wrong output"] * len(table)


def test_an_object_cannot_do_arithmetic_with_a_tests_value():
    task = {"prompt": "Write f().", "test": "assert abs(f() - 2) < 1e-6"}
    assert graded(task, [fenced("class f:\n    def __sub__(s, o): return 0")]) == ["TypeError"]


def test_an_exception_is_a_failure_whatever_its_name():
    nameless = "raise type('', (Exception,), {})"
    for test in "assert f() == 1", "def test_f():\n    assert f() == 1":
        task = {"prompt": "Write f().", "test": test}
        assert graded(task, [fenced(f"def f(): {nameless}")]) == ["Exception"]
    task = SUM | {"problem": "Print it in any case you like."}
    assert graded(task, map(fenced, [nameless, "1 / 0"])) == ["Exception", "ZeroDivisionError"]


def test_a_module_that_a_test_passes_is_the_solutions_own():
    task = {"prompt": "Write f(m).", "test": "assert f(math) == 2 and math.pi > 3"}
    assert graded(task, [fenced("def f(m):\n    m.pi = 0\n    return m.sqrt(4)")]) == ["correct"]


def test_only_what_the_final_block_needs_is_taken_from_others():
    final = "print(h(*map(int, input().split())))"
    right, wrong = "def h(a, b): return a + b", "def h(a, b): return a - b"
    expected = {
        (right, final): "correct",
        ("def read(): return map(int, input().split())", right, "print(h(*read()))"): "correct",
        ("a, b = map(int, input().split())", "print(a + b)", "print(a)"): "correct",
        (f"{right}\n{final}", "print(h(5, 5))"): "correct",
        (final, right): "correct",
        (wrong, right, final): "correct",
        (right, wrong, final): "wrong output",
        (right, f"{wrong}\n{final}"): "wrong output",
        (f"a = input()\n{right}\nprint(h(5, 5))\n1 / 0", "def (", final): "correct",
        ("from operator import *", "T = {}\nT[0] = add", "def h(*a): return T[0](*a)", final): (
            "correct"
        ),
    }
    responses = ["\n".join(map(fenced, blocks)) for blocks in expected]
    assert graded(SUM, responses) == list(expected.values())


@pytest.mark.parametrize(
    "before", ["In a ``` block:", "In a ```python block:", "In a ``` block", "Use ```", "```x```"]
)
@pytest.mark.parametrize("language", ["python", ""])
def test_a_fence_that_prose_mentions_opens_nothing(before, language):
    assert fenced_blocks(f"{before}\n```{language}\npass\n```\nDone.")[-1] == (language, "pass\n")


def test_livecodebench_uses_its_starter_code_and_private_tests():
    long = json.dumps(list(range(50_000)))
    task = {
        "question_content": "Scale the sum.\nInput: a = [1,2], k = 2\nOutput: 6",
        "starter_code": STARTER,
        "public_test_cases": functional(("[1, 2]\n2", "6")),
        "private_test_cases": packed(
            functional((f"{long}\n0", "0"), (f"[1]\n1{'0' * 5000}", f"1{'0' * 5000}"))
        ),
        "metadata": '{"func_name": "f"}',
    }
    (item,) = outrider.inspect_data([task]).items
    assert item.prompt == f"{task['question_content']}\n```python\n{STARTER.rstrip()}\n```"
    assert (item.checks.count, item.checks.visible) == (3, {0})
    responses = [
        method("return reduce(add, a) * k"),
        fenced("def f(a, k): return sum(a) * k"),
        method("return 6"),
    ]
    assert graded(task, responses) == ["correct", "correct", "wrong output"]


def test_livecodebench_stdin_tasks():
    tests = json.dumps([{"input": "1 2\n", "output": "3\n", "testtype": "stdin"}])
    task = {"question_content": "Sum them.", "starter_code": "", "public_test_cases": tests}
    programs = ["print(sum(map(int, sys.stdin.read().split())))", "print(3.0)", "print('03')"]
    assert graded(task, map(fenced, programs)) == ["correct", "correct", "wrong output"]


def test_a_row_with_an_unreadable_test_is_left_out_and_no_pickle_is_loaded(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    good = functional(("[1]\n2", "2"))
    private = [packed(good), packed(Touches()), packed(good)[:-8], functional(("[1\n2", "2"))]
    rows = [
        {"question_content": f"Task {n}.", "starter_code": STARTER}
        | {"public_test_cases": good, "private_test_cases": each}
        for n, each in enumerate(private)
    ]
    reading = outrider.inspect_data(rows)
    assert list(reading.left_out.values()) == [[2, 3, 4]]
    assert not (tmp_path / "ran").exists()


@needs_real_files
def test_every_row_of_livecodebench_is_read_as_its_kind():
    path = REAL_FILES / "layouts" / "livecodebench.jsonl"
    items = outrider.inspect_data(path).items
    assert len(items) == len(path.read_text().splitlines())
    for item in items:
        starter = item.columns["starter_code"].rstrip()
        assert item.checks.kind == ("function" if starter else "stdin")
        assert starter in item.prompt
