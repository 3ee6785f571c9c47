"""`outrider eval`: of models, of an endpoint, or of responses that exist already."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from outrider import distributed, fingerprints
from outrider.config import EvalConfig
from outrider.console import Display
from outrider.data.column_mapping import RawExample
from outrider.data.dataset import LoadedDataset, bulk_allocation, read_tables
from outrider.data.prompt_columns import without
from outrider.data.prompts import PromptBuilder
from outrider.data.responses import (
    Answered,
    Problems,
    ResponseTable,
    ScoreReader,
    text_attempt,
    unread_problem,
)
from outrider.errors import InputError
from outrider.evaluation.eval_sets import EvalSet, evaluation_sets, split
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.evaluator import Arrivals, Evaluator, Responder
from outrider.report.closing import show_results, update_report
from outrider.rewards.combined import Rewards
from outrider.runs.folder import RunFolder
from outrider.runs.inputs import check_base
from outrider.runs.series import ADAPTER_FILE, find_series, refuse_shards, run_of
from outrider.types import Ints

if TYPE_CHECKING:
    from outrider.models.source import ModelSource


def run_evaluation(config: EvalConfig) -> list[Evaluation]:
    display = Display(config.quiet)
    subject = _of_responses if config.responses else _of_endpoint if config.endpoint else _of_models
    if subject is not _of_models and distributed.world_size() > 1:  # there is no model to spread
        return distributed.once(run_evaluation)(config)
    with nullcontext(config.out) if config.out else TemporaryDirectory() as out:
        folder = RunFolder(Path(out))
        with folder.claimed(config):
            files = []
            for evaluation in subject(config, folder, display):
                files.append(evaluation.samples_file)
                display.evaluation(evaluation)
            show_results(folder, display)
            if config.out:
                update_report(folder, display, announce=True)
            # As they are stored, since a later set may have withdrawn an earlier one's verdicts.
            stored = {each.samples_file: each for each in folder.evaluations()}
    return [stored[file] for file in files]


def _of_models(config: EvalConfig, folder: RunFolder, display: Display) -> Iterator[Evaluation]:
    series = find_series(config.model)
    for name in series.values():
        if not (Path(name) / "config.json").is_file():
            refuse_shards(Path(name))
    eval_sets = evaluation_sets(config)
    from outrider.rollouts.runtime import Runtime

    sources = {step: _source(name, config) for step, name in series.items()}
    if config.sampler == "vllm" and len(sources) > 1:
        raise InputError("--sampler vllm evaluates one model in a run. Name one.")
    for step, source in sources.items():
        runtime = Runtime(config.model_copy(), source, display, None, eval_sets)
        with runtime.running():
            identity = runtime.load_policy().fingerprint(), source.fingerprint()
            folder.keep_verdict_rule(runtime.rewards.rule, runtime.rewards.fingerprint)
            for number, each in enumerate(eval_sets):
                collector = runtime.collector(number, step, folder)
                collector.on_accepted = partial(folder.write_config, config)
                yield collector.evaluate(each, step, runtime.responder(number, *identity))
        del runtime, collector  # before the next model loads


def _source(name: str, config: EvalConfig) -> "ModelSource":
    """The base under a run's adapters, and the start of its series, must be what it began from."""
    from outrider.models.source import inspect_adapter, inspect_model

    runs = (Path(each) for each in config.model if run_of(Path(each)) == Path(each).absolute())
    starts = {RunFolder(run).settings()["model"]: run for run in runs}
    is_adapter = Path(name, ADAPTER_FILE).is_file()
    if not (run := run_of(Path(name)) if is_adapter else starts.get(name)):
        if is_adapter:
            return inspect_adapter(Path(name), config.base_model, config.revision)
        return inspect_model(name, config.revision)
    settings = RunFolder(run).settings()
    revision = config.revision if config.base_model else settings.get("revision")
    base = inspect_model(config.base_model or settings["model"], revision)
    check_base(run, base.name, base.fingerprint(), "--base-model")
    return inspect_adapter(Path(name), base.name, base.revision) if is_adapter else base


def _of_endpoint(config: EvalConfig, folder: RunFolder, display: Display) -> Iterator[Evaluation]:
    from outrider.inference.endpoint import Endpoint

    def respond(endpoint: Endpoint, eval_set: EvalSet, seeds: dict[int, Ints]) -> Arrivals:
        places, items = list(seeds), eval_set.reading.items
        jobs = [(builder.messages(items[place]), seeds[place]) for place in places]
        for number, replies in endpoint.respond(jobs, eval_set.protocol):
            problem = unread_problem(items[places[number]])
            yield places[number], [text_attempt(problem, *reply) for reply in replies]

    endpoints = [Endpoint(config, model) for model in config.model]
    builder, eval_sets = PromptBuilder(config), evaluation_sets(config)
    for note in (note for each in eval_sets for note in each.reading.notes()):
        display.warn(note)
    items = [item for each in eval_sets for item in each.reading.items]
    if item := next(filter(builder.variables, items), None):
        column = "tools" if "tools" in builder.variables(item) else "chat_template_kwargs"
        raise InputError(
            f"{item.source}, row {item.number} has {column}, which is not sent to an endpoint. "
            f"{without(column)}"
        )
    with closing(Rewards.for_items(config, items, display)) as rewards, display:
        rewards.refuse_text_alone()
        folder.keep_verdict_rule(rewards.rule, rewards.fingerprint)
        for step, endpoint in enumerate(endpoints):
            for number, each in enumerate(eval_sets):
                items, file = each.reading.items, folder.sample_file(step, number)
                responder = Responder(
                    partial(respond, endpoint, each),
                    list(map(unread_problem, items)),
                    list(map(builder.messages, items)).__getitem__,
                    {"weights": "", "model": fingerprints.of_data(config.endpoint, endpoint.model)},
                    endpoint.caveats,
                )
                accepted = partial(folder.write_config, config)
                collector = Evaluator(config, folder, rewards, display, file, items, accepted)
                yield collector.evaluate(each, step, responder)


def _of_responses(config: EvalConfig, folder: RunFolder, display: Display) -> Iterator[Evaluation]:
    with bulk_allocation():
        found, score_column, caveats = _responses_by_evaluation(config, display)
    names = list(dict.fromkeys(name for _, name in found))
    rewards: Rewards | ScoreReader
    if score_column:
        rewards = ScoreReader(score_column, config.verdict_threshold)
        rewards.rule.show_on(display)
    else:
        firsts = [rows[0].item for problems in found.values() for rows in problems.values()]
        rewards = Rewards.for_items(config, firsts, display)
    with closing(rewards), display:
        if isinstance(rewards, Rewards):
            rewards.refuse_text_alone()
        folder.write_config(config)
        folder.keep_verdict_rule(rewards.rule, rewards.fingerprint)
        for (step, name), by_problem in sorted(found.items(), key=lambda pair: pair[0][0]):
            problems, short = _with_enough_samples(list(by_problem.values()), config)
            items = [rows[0].item for rows in problems if isinstance(rows[0].item, RawExample)]
            file = folder.sample_file(step, names.index(name))
            collector = Evaluator(config, folder, rewards, display, file, items)
            with display.activity(f"grading {name}"):
                collector.store(_attempts(problems, rewards), lambda _: {"weights": ""})
            yield collector.conclude(name, step, {}, [*caveats, *short])


def _with_enough_samples(
    problems: list[list[Answered]], config: EvalConfig
) -> tuple[list[list[Answered]], list[str]]:
    """The problems to evaluate, and a caveat if --samples has left some out."""
    least = config.samples if "samples" in config.model_fields_set else 1
    problems = problems[: config.limit]
    kept = [rows for rows in problems if sum(len(row.texts) for row in rows) >= least]
    if not kept:
        raise InputError(f"No problem has {least} responses. Lower --samples, or leave it out.")
    if short := len(problems) - len(kept):
        return kept, [f"{short:,} problems have fewer than {least} samples, and were left out."]
    return kept, []


def _responses_by_evaluation(
    config: EvalConfig, display: Display
) -> tuple[dict[tuple[int, str], dict[Any, list[Answered]]], str | None, list[str]]:
    """By step and set and then by problem; the column of their scores, if used; and caveats."""
    problems = Problems(config.data, config) if config.data else None
    found: dict[tuple[int, str], dict[Any, list[Answered]]] = defaultdict(lambda: defaultdict(list))
    unread, score_columns = LoadedDataset("", []), set[str | None]()
    for table in read_tables(config.responses, "test", config, config.response_column):
        if "step" in table.columns:  # a trainer's dumps are named after their steps
            table.label = Path(table.name).resolve().parent.name
        for name, part in split(table, config).items():
            reader = ResponseTable(
                part, config, problems, config.score_column, may_trust_scores=True
            )
            score_columns.add(reader.score)
            if len(score_columns) > 1:
                raise InputError(
                    f"{table.name} would be graded in another way than the files before it. "
                    f"Evaluate them apart, or give --data or --score-column for all."
                )
            for each in reader:
                if not isinstance(each.item, RawExample):
                    unread.left_out[table.name, each.item].append(each.number)
                    continue
                if not each.item.prompt:
                    raise InputError(
                        f"{table.name}, row {each.number} has neither a prompt nor an id, so the "
                        f"samples of its problem cannot be told. Name one with --prompt-column."
                    )
                problem = each.item.text, each.item.answer
                found[_step_of(each, table.name), name][problem].append(each)
    for note in unread.notes():
        display.warn(note)
    if not found:
        raise InputError("No response is left.")
    return found, score_columns.pop(), unread.caveats()


def _step_of(answered: Answered, source: str) -> int:
    """Responses from different steps are of different models, and must not be pooled."""
    value = answered.row.get("step")
    if found := re.fullmatch(r"(?:[A-Za-z_]+-?)?(\d+)(?:\.0*)?", str(value or 0).strip()):
        return int(found[1])
    raise InputError(
        f"{source}, row {answered.number}: its step is {value!r:.40}. That column is read as the "
        f"training step, so make it a whole number, or rename it."
    )


def _attempts(problems: list[list[Answered]], rewards: Rewards | ScoreReader) -> Arrivals:
    for place, rows in enumerate(problems):
        assert isinstance(rows[0].item, RawExample)
        problem = unread_problem(rows[0].item)
        replies = (reply for row in rows for reply in zip(row.texts, row.finished, strict=True))
        attempts = [text_attempt(problem, *reply) for reply in replies]
        if isinstance(rewards, ScoreReader):
            rewards.expect(attempts, [score for row in rows for score in row.scores or ()])
        yield place, attempts
