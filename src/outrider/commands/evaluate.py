"""`outrider eval`: of models, of an endpoint, or of responses that exist already."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from outrider import distributed, fingerprints
from outrider.commands.evaluate_responses import evaluate_responses
from outrider.config.commands import EvalConfig
from outrider.data.prompt_columns import without
from outrider.data.prompts import PromptBuilder, refuse_written_turns
from outrider.data.responses import text_attempt, unread_problem
from outrider.episodes.toolbox import with_toolbox
from outrider.errors import InputError
from outrider.evaluation.eval_sets import EvalSet, evaluation_sets
from outrider.evaluation.evaluation import Evaluation, Evaluations
from outrider.evaluation.evaluator import Evaluator, Responder
from outrider.evaluation.tables import show_evaluation
from outrider.models.folders import refuse_shards
from outrider.rewards.combined import Rewards
from outrider.rewards.verifier import Attempt
from outrider.rollouts.generator import RolloutJob
from outrider.runs.folder import RunFolder
from outrider.runs.loaded_models import LoadedModels
from outrider.runs.scratch import Scratch
from outrider.runs.series import find_series
from outrider.training.reporting import show_results, update_report

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from outrider.rollouts.runtime import Runtime


def run_evaluation(config: EvalConfig, loaded: LoadedModels) -> Evaluations:
    """Evaluate models, an endpoint or existing responses, and store and return the results."""
    if config.out:
        return Evaluations(_evaluate_into(config.out, config, loaded))
    scratch = Scratch()  # the results keep it, so that they can be compared
    results = _evaluate_into(Path(scratch), config, loaded)
    if distributed.is_first():
        results = [replace(each, folder=scratch) for each in results]
    return Evaluations(results)


def _evaluate_into(out: Path, config: EvalConfig, loaded: LoadedModels) -> list[Evaluation]:
    if config.responses:
        evaluate = evaluate_responses
    else:
        evaluate = _evaluate_endpoint if config.endpoint else _evaluate_models
    if evaluate is not _evaluate_models and distributed.world_size() > 1:
        # Without a local model there is nothing to distribute, so one rank does all the work.
        return distributed.once(_evaluate_into)(out, config, loaded)
    folder = RunFolder(out)
    with folder.claimed(config), loaded.saved(folder):
        files = []
        for evaluation in evaluate(config, folder):
            files.append(evaluation.samples_file)
            folder.record_evaluation(evaluation)
            show_evaluation(evaluation)
        show_results(folder)
        if config.out:
            update_report(folder, announce=True)
        # They are read back, since a later set may have withdrawn an earlier one's verdicts.
        stored = {each.samples_file: each for each in folder.evaluations()}
    return [stored[file] for file in files]


def _evaluate_models(config: EvalConfig, folder: RunFolder) -> Iterator[Evaluation]:
    series = find_series(config.model)
    for name in series.values():
        if not (Path(name) / "config.json").is_file():
            refuse_shards(Path(name))
    with_rewards, toolbox = with_toolbox(config)
    eval_sets = evaluation_sets(with_rewards)
    from outrider.models.out_of_memory import explaining_out_of_memory
    from outrider.rollouts.runtime import Runtime
    from outrider.runs.sources import evaluated_source

    sources = {step: evaluated_source(name, config) for step, name in series.items()}
    if config.sampler == "vllm" and len(sources) > 1:
        raise InputError("--sampler vllm evaluates one model in a run. Name one.")
    for step, source in sources.items():
        datasets = [(each.dataset, each.params.max_new_tokens) for each in eval_sets]
        runtime = Runtime(with_rewards, source, datasets, toolbox)
        with explaining_out_of_memory(), closing(runtime):
            yield from _evaluate_model(config, folder, runtime, eval_sets, step)


def _evaluate_model(
    config: EvalConfig, folder: RunFolder, runtime: "Runtime", eval_sets: list[EvalSet], step: int
) -> Iterator[Evaluation]:
    policy = runtime.load_policy()
    identity = policy.fingerprint(), runtime.source.fingerprint()
    folder.keep_verdict_rule(runtime.rewards.rule, runtime.rewards.fingerprint)
    for number, (each, problems) in enumerate(zip(eval_sets, runtime.problem_sets, strict=True)):
        evaluator = Evaluator(
            config, runtime.rewards, folder.sample_file(step, number), problems.items
        )
        responder = Responder.of_model(runtime, problems, *identity)
        runtime.update_weights(policy, each.params)
        yield evaluator.evaluate(each, step, responder, partial(folder.write_config, config))
    runtime.sampler.sleep()


def _evaluate_endpoint(config: EvalConfig, folder: RunFolder) -> Iterator[Evaluation]:
    from outrider.inference.endpoint import Endpoint

    def respond(
        endpoint: Endpoint, eval_set: EvalSet, queue: deque[RolloutJob]
    ) -> Iterator[tuple[RolloutJob, list[Attempt]]]:
        jobs, items = [queue.popleft() for _ in range(len(queue))], eval_set.dataset.items
        requests = [(builder.messages(items[job.key[0]]), job.seeds) for job in jobs]
        for number, replies in endpoint.respond(requests, eval_set.params):
            yield jobs[number], [text_attempt(jobs[number].problem, *reply) for reply in replies]

    endpoints = [Endpoint(config, model) for model in config.model]
    builder, eval_sets = PromptBuilder(config), evaluation_sets(config)
    for each in eval_sets:
        for note in each.dataset.notes():
            logger.warning(note)
    items = [example for each in eval_sets for example in each.dataset.items]
    if config.chat_template:
        refuse_written_turns(items)
    if example := next(filter(builder.variables, items), None):
        column = "tools" if "tools" in builder.variables(example) else "chat_template_kwargs"
        raise InputError(
            f"{example.source}, row {example.number} has {column}, which is not sent to an "
            f"endpoint. {without(column)}"
        )
    with closing(Rewards.for_examples(config, items)) as rewards:
        rewards.refuse_text_alone()
        folder.keep_verdict_rule(rewards.rule, rewards.fingerprint)
        for step, endpoint in enumerate(endpoints):
            for number, each in enumerate(eval_sets):
                items, file = each.dataset.items, folder.sample_file(step, number)
                responder = Responder(
                    partial(respond, endpoint, each),
                    list(map(unread_problem, items)),
                    list(map(builder.messages, items)).__getitem__,
                    {"weights": "", "model": fingerprints.of_data(config.endpoint, endpoint.model)},
                    endpoint.caveats,
                )
                evaluator = Evaluator(config, rewards, file, items)
                yield evaluator.evaluate(
                    each, step, responder, partial(folder.write_config, config)
                )
