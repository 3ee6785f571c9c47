import json
import re
import shutil

import numpy as np
import pytest
import tiny
from playwright.sync_api import sync_playwright

import outrider
from outrider import InputError
from outrider.report.methods import log_table

MARKUP = "</script><img src=x onerror='document.title=1'><b>bold</b> &amp; {{ 7 * 7 }}"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    def open_page(path, **device):
        page, complaints = browser.new_page(**device), []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda r: r.url == path.as_uri() or complaints.append(r.url))
        page.goto(path.as_uri())
        assert page.locator(".chart").count() == page.locator(".chart .cartesianlayer").count() > 0
        assert complaints == []
        return page

    return open_page


def responses(chances_by_step, text="", samples=16):
    rng = np.random.default_rng(0)
    return [
        {
            "step": step,
            "question": f"problem {number} {text}",
            "answer": 0,
            "data_source": "first" if number % 2 else f"second {text}",
            "responses": [
                f"{text} \\boxed{{{n}}}"
                for n in (rng.random(samples) > p) * rng.integers(1, 4, samples)
            ],
        }
        for step, chances in chances_by_step.items()
        for number, p in enumerate(chances)
    ]


def test_a_collapse_is_named_and_markup_stays_text(tmp_path, visit):
    wide = np.random.default_rng(1).beta(1, 3, 300)
    rows = responses({0: wide, 10: wide, 20: wide > 0.25}, MARKUP)
    outrider.evaluate(responses=rows, out=tmp_path / "<i>run")
    page = visit(tmp_path / "<i>run" / "report.html")
    assert re.search(r"pass@16 fell by [\d.]+ points", page.inner_text("h1"))
    assert page.inner_text(".meaning b") == "Collapsing."
    assert "The fall shows from step 20" in (verdict := page.inner_text(".verdict"))
    assert "stop by step 10" in verdict and MARKUP in verdict

    page.select_option(".browser select", "left the boundary")
    page.click("summary")
    shown = page.locator(".problem[open]")
    shown.locator(".sides").wait_for()
    assert f"{MARKUP} \\boxed{{0}}" in shown.inner_text() and "error class: " in shown.inner_text()
    page.fill(".browser input", "no such problem")
    assert page.locator("summary").count() == page.locator("main img, main i, pre b").count() == 0
    assert page.title() == "<i>run · Outrider"


def test_runs_stand_side_by_side_with_their_methods_panels(train, tmp_path, visit):
    held_out = {"eval_data": [{"question": f"x {i}"} for i in range(12)], "eval_samples": 4}
    runs = [train(method, method=method, **held_out).path for method in ("dars+edas", "bbg")]
    page = visit(outrider.write_report(*runs, out=tmp_path / "both.html"))
    titles = " | ".join(page.locator("figcaption").all_inner_texts())
    for title in (
        "at the end",
        "against pass@1",
        "Entropy",
        "effort",
        "Boundary",
        "DARS",
        "BBG",
        "Time",
    ):
        assert title in titles
    assert page.locator(".meaning b").all_inner_texts() == ["Too few problems to tell."] * 2


@pytest.mark.parametrize(
    ("reward", "words"),
    [(tiny.digits, "Give --eval-data"), (lambda prompts: [1] * len(prompts), "use harder --data")],
)
def test_a_run_without_held_out_problems_says_what_to_do(train, reward, words):
    assert words in (train(reward=reward).path / "report.html").read_text()


def test_two_evaluations_are_held_against_each_other(tmp_path, capsys):
    for name, chance in ("base", 0.03), ("trained", 0.3):
        outrider.evaluate(responses=responses({0: [chance] * 100}), out=tmp_path / name, quiet=True)
    outrider.write_report(tmp_path / "base", tmp_path / "trained", out=tmp_path / "r.html")
    out = capsys.readouterr().out
    assert out.startswith("trained: On ") and "Finding: gaining" in out


def test_long_responses_do_not_grow_the_page_past_its_limit(tmp_path):
    rows = responses({0: [0.3] * 200, 1: [0.2] * 200}, "<語>" * 700, samples=6)
    outrider.evaluate(responses=rows, split_by="", out=tmp_path, quiet=True)
    assert (tmp_path / "report.html").stat().st_size < 10**7


def test_only_a_report_is_overwritten(train, tmp_path):
    (tmp_path / "notes.html").write_text("mine")
    with pytest.raises(InputError, match="is not a report"):
        outrider.write_report(train().path, out=tmp_path / "notes.html")


def test_a_run_warns_of_collapse_and_keeps_its_widest_model(train, capsys):
    def reward(prompts, trainer_state):
        if not prompts[0].startswith("x"):
            return [i % 2 for i in range(len(prompts))]
        # Of eight samples: one right, then two, and then half the problems always and half never.
        step = trainer_state.global_step
        return [int(p[2:]) % 2 if step == 2 else i % 8 <= step for i, p in enumerate(prompts)]

    held_out = {"eval_data": [{"question": f"x {i}"} for i in range(40)], "eval_samples": 8}
    run = train(reward=reward, eval_every=1, keep_best=4, **held_out)
    assert "Step 2: collapsing on data. The model is right more often" in capsys.readouterr().err
    assert json.loads((run.path / "best" / "best.json").read_text())["step"] == 1
    at_step_1 = train("short", reward=reward, steps=1).model / "model.safetensors"
    assert (run.path / "best" / "model.safetensors").read_bytes() == at_step_1.read_bytes()


def test_tensorboard_gets_the_steps_and_the_evaluations(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(trackers="tensorboard", eval_data=[{"question": "x"}], eval_samples=2)
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    logged = [event.value for event in events.Scalars("train/entropy")]
    assert logged == pytest.approx([step["entropy"] for step in run.metrics])
    assert [event.step for event in events.Scalars("eval/data/pass@2")] == [0, 2]


def rows_of(right, samples=4, step=0, prompt=lambda n: f"problem {n}", text=""):
    """Of problem n's responses, the first `right[n]` are correct."""
    return [
        {
            "step": step,
            "prompt": prompt(n),
            "answer": 1,
            "responses": [f"{text} p{n}r{i}. \\boxed{{{int(i < c)}}}" for i in range(samples)],
        }
        for n, c in enumerate(right)
    ]


@pytest.fixture
def report(tmp_path):
    def write(rows):
        outrider.evaluate(responses=rows, out=tmp_path / "run", quiet=True)
        return tmp_path / "run" / "report.html"

    return write


def chart(page, title):
    return page.locator(f".chart[aria-label^='{title}']").first


def opened(page):
    page.click(".problem summary")
    page.locator(".problem[open] .sides").wait_for()
    return page.locator(".problem[open]")


def test_two_files_of_other_names_open_with_their_comparison_and_share_charts(tmp_path, visit):
    for name, right in ("base", [0] * 100), ("trained", [4] * 100):
        rows = [{key: row[key] for key in row.keys() - {"step"}} for row in rows_of(right)]
        (file := tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        outrider.evaluate(responses=str(file), out=tmp_path / name, quiet=True)
    folders = tmp_path / "base", tmp_path / "trained"
    page = visit(outrider.write_report(*folders, out=tmp_path / "r.html"))
    assert page.inner_text("h1") == "pass@1 rose by 100 points; pass@4 rose by 100 points"
    assert page.locator(".meaning b").all_inner_texts() == ["Gaining.", "Baseline."]
    curves = chart(page, "pass@k on base and trained").evaluate("c => c.chart.traces")
    assert {each["name"]: each["y"][0] for each in curves} == {"base": 0, "trained": 1}
    layout = chart(page, "pass@4 against").evaluate("c => c.layout")
    assert layout["xaxis"]["range"] == layout["yaxis"]["range"] == [0, 1]


def test_shortened_metrics_and_logs_say_by_how_much(train, visit):
    path = train(steps=1).path
    step = json.loads((path / "metrics.jsonl").read_text()) | {f"my/{n}": n for n in range(15)}
    lines = (json.dumps(step | {"step": n + 1}) + "\n" for n in range(400))
    (path / "metrics.jsonl").write_text("".join(lines))
    text = visit(outrider.write_report(path)).inner_text("main")
    assert "400 steps are averaged into 300 points" in text
    left_out = sum("/" in key for key in step) - 12
    assert f"{left_out} more metrics are only in metrics.jsonl" in text
    table = log_table("Steps", path / "metrics.jsonl", {"step": "Step"})
    assert table.title == "Steps: 20 of the 400 in run/metrics.jsonl"


def test_a_single_dot_stands_on_an_axis_of_possible_shares(report, visit):
    page = visit(report(rows_of([0, 1] * 9, samples=1)))
    low, high = chart(page, "pass@k").evaluate("c => c.layout.yaxis.range")
    assert 0 <= low < 0.5 < high <= 1


def test_the_noise_is_drawn_for_each_direction(report, visit):
    page = visit(report(rows_of([0] * 50, samples=2) + rows_of([1] * 50, samples=8, step=1)))
    bars = chart(page, "Boundary").evaluate("c => c.data.map(t => [t.offsetgroup, t.y[0]])")
    # The one correct sample of ten falls among the later eight with a chance of 0.8.
    assert bars == [["entered", 50], ["left", 0], ["entered", 40], ["left", 10]]
    assert "The boundary is the set of problems" in page.inner_text(".verdict")


def test_long_responses_are_read_in_full_and_searched(report, visit):
    long = "a " * 1000 + "needle" + " b" * 1000
    page = visit(report(rows_of([1] * 5, text=long)))
    page.fill(".browser input", "NEEDLE")
    assert page.inner_text(".count").startswith("5 of 5 problems match")
    page.fill(".browser input", "p3r3.")  # which is not the first response of its class
    assert page.inner_text(".count").startswith("1 of 5 problems match")
    assert f"{long} p3r3." in opened(page).inner_text()


def test_what_does_not_fit_is_counted_and_can_be_found(report, visit, monkeypatch):
    monkeypatch.setattr("outrider.report.page.BROWSER_BYTES", 60_000)
    long = "word " * 3000
    page = visit(report(rows_of([1] * 57, text=long) + rows_of([0] * 57, step=1, text=long)))
    page.select_option(".browser select", "left the boundary")
    listed = page.locator(".problem").count()
    assert 1 < listed < 57
    assert f"holds {listed} of these 57 problems, and {3 * listed} of their {8 * listed}" in (
        page.inner_text(".count")
    )
    page.fill(".browser input", "problem 1")
    shown = opened(page).inner_text()
    assert "characters left out" in shown and "2 of 4 responses are here" in shown
    line, file = re.search(r"line (\d+) of (\S+\.jsonl)", shown).groups()
    with open(file) as stored:  # noqa: PTH123
        row = json.loads(stored.readlines()[int(line) - 1])
    assert row["prompt"] == "problem 1" and long in row["rollouts"][0]["text"]


@pytest.mark.parametrize(
    "prompt",
    [
        lambda n: [{"role": "system", "content": "Be " * 99}, {"role": "user", "content": f"Q{n}"}],
        lambda n: "An example. " * 99 + f"Q{n}",
    ],
)
def test_rows_show_what_differs_between_prompts(report, visit, prompt):
    page = visit(report(rows_of([1] * 3, prompt=prompt)))
    titles = page.locator(".title").all_inner_texts()
    assert [title.removeprefix("… ") for title in titles] == ["Q0", "Q1", "Q2"]


def test_only_truncated_responses_are_tagged_so(report, visit):
    path = report(rows_of([0]))
    (file,) = path.parent.glob("samples/*.jsonl")
    file.write_text(re.sub(r'("finished": ?)true', r"\1false", file.read_text(), count=1))
    shown = opened(visit(outrider.write_report(path.parent)))
    headings = shown.locator(".class > .note").all_inner_texts()
    assert [text.split(" · ")[0] for text in headings] == ["wrong3 of 4", "wrongtruncated1 of 4"]


def test_a_swipe_over_a_chart_scrolls_a_phone(report, visit):
    page = visit(report(rows_of([1] * 50) + rows_of([2] * 50, step=1)), **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    (curves := chart(page, "pass@k")).scroll_into_view_if_needed()
    box, top = curves.bounding_box(), page.evaluate("scrollY")
    axes = "c => [c.layout.xaxis.range, c.layout.yaxis.range]"
    before, touch = curves.evaluate(axes), page.context.new_cdp_session(page)
    for kind, moved in ("touchStart", 0), *(("touchMove", 20 * i) for i in range(1, 6)):
        point = {"x": 200 + moved / 4, "y": box["y"] + 200 - moved}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    page.wait_for_function(f"() => scrollY > {top}")
    assert curves.evaluate(axes) == before


def test_the_page_and_its_charts_follow_the_dark_theme(report, visit):
    page = visit(report(rows_of([1] * 5)))
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 29)"
    page.locator(".main-svg[style*='rgb(27, 33, 43)']").wait_for()
