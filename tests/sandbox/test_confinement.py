"""Every attempt here is aimed at a file, process or listener that the test itself has made."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from outrider import InputError
from outrider.config.grading import CodeConfig
from outrider.sandbox import sandbox as module
from outrider.sandbox.sandbox import Sandbox


@pytest.fixture(scope="module")
def sandbox():
    os.environ["OUTRIDER_TEST_SECRET"] = "hunter2"
    sandbox = Sandbox(CodeConfig(seconds=0.5, memory_mb=200, output_mb=1), workers=1)
    del os.environ["OUTRIDER_TEST_SECRET"]
    yield sandbox
    sandbox.close()


def outcome(sandbox, code):
    error = sandbox.value(f"import os, socket, threading, time\n{code}", "0")[0]
    assert sandbox.value("", "1 + 1") == (None, 2)  # the next one is spared
    return error


@pytest.mark.parametrize(
    "attempt",
    [
        "open(path).read()",
        "open(path, 'a')",
        "open(path + '.new', 'w')",
        "os.listdir(os.path.dirname(path))",
        "os.remove(path)",
        "os.rename(path, 'mine')",
        "os.link(path, 'mine')",
        "os.truncate(path, 0)",
        "os.chmod(path, 0o777)",
        "os.utime(path, (0, 0))",
    ],
)
def test_the_users_files_are_out_of_reach(sandbox, tmp_path, attempt):
    (file := tmp_path / "notes").write_text("private")
    before = file.stat()
    assert outcome(sandbox, f"path = {str(file)!r}\n{attempt}") == "PermissionError"
    assert (file.stat(), list(tmp_path.iterdir())) == (before, [file])


def test_the_environment_is_out_of_reach(sandbox):
    assert sandbox.value("import os", "'hunter2' in os.environ.values()") == (None, False)
    assert outcome(sandbox, f"open('/proc/{os.getpid()}/environ')") == "PermissionError"


def test_a_listener_is_out_of_reach(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert outcome(sandbox, f"socket.create_connection({server.getsockname()})")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_no_process_can_be_started_or_signalled(sandbox):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        for attempt in (
            f"os.kill({bystander.pid}, 9)",
            "os.fork()",
            "os.execv('/bin/true', ['true'])",
        ):
            assert outcome(sandbox, attempt) == "PermissionError"
        bystander.communicate(b"\n")
    assert bystander.returncode == 0


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("while True: pass", "timed out"),
        ("time.sleep(60)", "timed out"),
        ("x = 9 ** 9 ** 9", "timed out"),
        ("x = bytearray(300 << 20)", "MemoryError"),
        ("open('big', 'w').write('x' * (2 << 20))", "too much output"),
        ("for i in range(10 ** 6): open(str(i), 'w').close()", "too much output"),
        (
            "threading.stack_size(1 << 16)\n"
            "for _ in range(200): threading.Thread(target=time.sleep, args=[9]).start()\n"
            "time.sleep(9)",
            "too many threads",
        ),
        ("import ctypes\nctypes.string_at(0)", "crashed"),
        ("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "ValueError"),
    ],
)
def test_limits(sandbox, code, error):
    assert outcome(sandbox, code) == error


def test_a_result_past_the_limit_is_refused(sandbox):
    assert sandbox.value("", "'x' * (2 << 20)")[0] == "too much output"


def test_the_scratch_folder_can_be_used_and_is_fresh_each_time(sandbox):
    use = (
        "import os, tempfile\nos.makedirs('a/b')\nopen('a/b/c', 'w').write('1')\ntempfile.mkdtemp()"
    )
    assert sandbox.value(use, "open('a/b/c').read()") == (None, "1")
    assert sandbox.value("import os", "os.listdir()") == (None, [])


def test_nothing_outlives_its_verdict_or_its_worker():
    sandbox = Sandbox(CodeConfig(), workers=1)
    linger = "import os, threading, time\nthreading.Thread(target=time.sleep, args=[60]).start()"
    _, (candidate, keeper, scratch) = sandbox.value(
        linger, "os.getpid(), os.getppid(), os.getcwd()"
    )
    assert not psutil.pid_exists(candidate)
    sandbox.close()
    assert not psutil.pid_exists(keeper)
    assert not Path(scratch).exists()


def test_a_test_that_never_ends_costs_one_verdict(sandbox):
    job = {"sources": [""], "names": {}, "setup": "", "tests": "while True: pass", "count": 1}
    began = time.monotonic()
    assert sandbox.run("function", job | {"go_on": False}).result() is None
    assert time.monotonic() - began < 60
    assert sandbox.value("", "1") == (None, 1)


def test_confinement_that_does_not_hold_is_noticed_and_refused(monkeypatch):
    allow_all = bytes.fromhex("06000000" + "0000ff7f")
    monkeypatch.setattr(module, "seccomp_filter", lambda: allow_all)
    with pytest.raises(InputError, match=r"code could open a socket.*--code.unsafe-no-isolation"):
        Sandbox(CodeConfig())


def test_without_libseccomp_only_the_explicit_flag_runs_code(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyseccomp", None)
    with pytest.raises(InputError, match=r"libseccomp is missing.*apt install"):
        Sandbox(CodeConfig())
    sandbox = Sandbox(CodeConfig(unsafe_no_isolation=True))
    assert sandbox.value("", "6 * 7") == (None, 42)
    sandbox.close()


def test_the_interpreter_can_be_chosen(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    sandbox = Sandbox(CodeConfig(python=tmp_path / "bin" / "python"))
    assert sandbox.value("import sys", "sys.prefix") == (None, str(tmp_path))
    with pytest.raises(InputError, match="has no pytest"):
        sandbox.require("pytest", "")
    sandbox.close()
    with pytest.raises(InputError, match="no such interpreter"):
        Sandbox(CodeConfig(python="nowhere/python"))
