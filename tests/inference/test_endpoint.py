import json
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny

import outrider
from outrider import InputError

PROBLEMS = [{"question": f"{i} + 1", "answer": 1} for i in range(4)]
KEY = "sk-test-0123456789"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            fault = server.fault(len(server.requests), body)
            server.open += 1
            server.most_open = max(server.most_open, server.open)
        time.sleep(0.005)
        with server.lock:
            server.open -= 1
        if fault == "drop":
            return
        n = 1 if fault == "ignore n" else body.get("n", 1)
        texts = [f"{fault == 'greedy' or body['seed'] + i} \\boxed{{1}}" for i in range(n)]
        choices = [{"message": {"content": t}, "text": t, "finish_reason": "stop"} for t in texts]
        status = fault if isinstance(fault, int) else 200
        reply = {"choices": choices} if status == 200 else {"error": f"not with {KEY}"}
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[:9] if fault == "tear" else data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.lock, server.requests, server.open, server.most_open = threading.Lock(), [], 0, 0
        server.fault = lambda number, body: None
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.settings = {"endpoint": f"http://127.0.0.1:{server.server_port}", "model": "m"}
        server.settings |= {"data": PROBLEMS, "samples": 10, "concurrent_requests": 3}
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "fault",
    [
        lambda number, body: 429 if number < 7 else None,
        lambda number, body: {1: "drop", 2: "tear", 3: 503}.get(number),
        lambda number, body: "ignore n",
        lambda number, body: 400 if "n" in body else None,
    ],
    ids=["429", "lost", "ignores n", "refuses n"],
)
def test_every_sample_arrives_and_the_key_is_stored_nowhere(server, tmp_path, fault):
    server.fault = fault
    (result,) = outrider.evaluate(**server.settings, out=tmp_path)
    assert (result.problems, result.samples, result.avg) == (4, 10, 1)
    assert server.most_open <= 3
    assert {request["key"] for request in server.requests} == {f"Bearer {KEY}"}
    assert len({request["seed"] for request in server.requests}) >= 8
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*.*"))


def test_the_protocol_is_sent(server):
    protocol = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "stop": ["Q:"]}
    outrider.evaluate(
        **server.settings, **protocol, max_new_tokens=9, chat_template=False, instruction=""
    )
    expected = protocol | {"max_tokens": 9, "path": "/v1/completions"}
    assert all(request.items() >= expected.items() for request in server.requests)
    assert {request["prompt"] for request in server.requests} == {p["question"] for p in PROBLEMS}


def test_a_failure_keeps_what_was_paid_for_and_does_not_echo_the_key(server, tmp_path):
    settings = server.settings | {"samples": 8, "concurrent_requests": 1, "out": tmp_path}
    server.fault = lambda number, body: 401 if number > 2 else None
    with pytest.raises(InputError, match=r"401.*not with \[key\]"):
        outrider.evaluate(**settings)
    server.requests, server.fault = [], lambda number, body: None
    assert outrider.evaluate(**settings)[0].samples == 8
    assert sum(request["n"] for request in server.requests if request["key"]) in (16, 24)


def test_a_server_that_ignores_the_temperature_is_refused(server):
    server.fault = lambda number, body: "greedy"
    with pytest.raises(InputError, match="ignores the temperature"):
        outrider.evaluate(**server.settings)
    assert outrider.evaluate(**server.settings, temperature=0)[0].avg == 1


def test_a_key_in_the_url_is_refused(server):
    url = server.settings["endpoint"].replace("//", "//me:secret@")
    with pytest.raises(InputError, match="Put the key in OPENAI_API_KEY"):
        outrider.evaluate(**server.settings | {"endpoint": url})


def test_against_transformers_serve(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    model = tiny.save_model(tmp_path / "model")
    (tmp_path / "model" / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", model]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as process:
        try:
            (result,) = outrider.evaluate(
                endpoint=f"http://127.0.0.1:{port}/v1",
                model=model,
                data=PROBLEMS[:2],
                reward=tiny.digits,
                samples=10,
                max_new_tokens=8,
                retries=20,  # which also waits for it to start
                concurrent_requests=2,
            )
        finally:
            process.kill()
    assert result.samples == 10
    assert 0 < result.avg < result.pass_at[10] and result.cut_off > 0


def test_the_checkpoints_own_sampling_settings_are_switched_off(server):
    (result,) = outrider.evaluate(**server.settings)
    neutral = {"top_k": -1, "repetition_penalty": 1, "min_p": 0, "top_p": 1}
    assert all(request.items() >= neutral.items() for request in server.requests)
    assert result.caveats == []


def test_a_server_that_refuses_them_qualifies_the_result(server, tmp_path):
    server.fault = lambda number, body: (
        400 if body.keys() & {"top_k", "generation_config"} else None
    )
    for _ in range(2):
        (result,) = outrider.evaluate(**server.settings, out=tmp_path)
        assert result.samples == 10 and "defaults of its own" in result.caveats[0]
    with pytest.raises(InputError, match="400"):
        outrider.evaluate(**server.settings, top_k=20)


def test_another_endpoints_samples_are_not_reused(server, tmp_path):
    outrider.evaluate(**server.settings, out=tmp_path)
    other = {"endpoint": f"{server.settings['endpoint']}/other/v1"}
    with pytest.raises(InputError, match=r"--endpoint .* was started with"):
        outrider.evaluate(**server.settings | other, out=tmp_path)
