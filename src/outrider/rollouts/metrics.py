"""The metrics of a training step's rollouts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from numbers import Real

import numpy as np

from outrider.rewards.combined import Rewards
from outrider.rollouts.buckets import totals_by_accuracy
from outrider.rollouts.step import Rollouts
from outrider.types import Group, Metrics, Rollout, surprisals

BY_VERDICT = (
    *("accuracy", "all_wrong", "all_correct", "unjudged", "error_entropy", "stuck_on_one_error"),
    *("groups_by_accuracy", "rollouts_by_accuracy", "advantage_by_accuracy"),
)
"""The metrics that are null in a run without verdicts."""


def every_rollout(groups: Sequence[Group]) -> list[Rollout]:
    """Return the groups' rollouts, including the unscored ones."""
    return [rollout for group in groups for rollout in group.rollouts + group.unscored]


def failure_shares(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """Return the shares of rollouts that gave no answer, were truncated, or timed out."""
    return {
        "no_answer": float(np.mean([r.verdict.outcome == "no_answer" for r in rollouts])),
        "cut_off": float(np.mean([not r.finished for r in rollouts])),
        "timed_out": float(np.mean([r.verdict.outcome == "timed_out" for r in rollouts])),
    }


def rollout_metrics(rollouts: Rollouts) -> Metrics:
    """Return the metrics of a step's rollouts.

    Counts cover every sampling round. Means cover only the first round, because later rounds favour
    hard problems and would bias them.
    """
    sampled, first = every_rollout(rollouts.groups), every_rollout(rollouts.first_rounds)
    scored = [group for group in rollouts.first_rounds if group.rollouts]
    with_verdicts = [group for group in scored if group.has_verdicts]
    errors = [surprisals(classes) for g in with_verdicts if len(classes := g.error_classes) > 1]
    graded = [group for group in rollouts.groups if group.problem.graded]
    pooled = [group for group in graded if group.rollouts]
    rewards = [rollout.reward for group in scored for rollout in group.rollouts]
    return {
        "rollouts": len(sampled),
        "rollouts_per_prompt": len(sampled) / len(rollouts.first_rounds),
        "generated_tokens": sum(rollout.length for rollout in sampled),
        "unscored_rollouts": sum(len(group.unscored) for group in graded),
        "unjudged": _mean(
            r.verdict.outcome == "unscored" for g in with_verdicts for r in g.rollouts
        ),
        "reward": _mean(group.rewards.mean() for group in scored),
        "reward_std": float(np.std(rewards, ddof=1)) if len(rewards) > 1 else None,
        "frac_reward_zero_std": _mean(np.ptp(group.rewards) == 0 for group in scored),
        "accuracy": _mean(group.correct.mean() for group in with_verdicts),
        "all_wrong": _mean(group.successes == 0 for group in with_verdicts),
        "all_correct": _mean(group.successes == len(group) for group in with_verdicts),
        "groups_by_accuracy": totals_by_accuracy(pooled, [1] * len(pooled)),
        "rollouts_by_accuracy": totals_by_accuracy(pooled, [len(group) for group in pooled]),
        "error_entropy": _mean(surprisal.mean() for surprisal in errors),
        "stuck_on_one_error": _mean(not surprisal.any() for surprisal in errors),
        "entropy": float(np.concatenate([r.entropies[r.written] for r in first]).mean()),
        "response_tokens": _mean(rollout.length for rollout in first),
        **failure_shares(first),
        "grade_seconds": rollouts.generator.grading_seconds,
        **_episodes(first),
        **_extras(first),
        **_only_reward(rollouts, rewards),
    }


def _episodes(rollouts: Sequence[Rollout]) -> Metrics:
    """Return the means of the rollouts that are episodes, or nothing if none is."""
    episodes = [rollout.episode for rollout in rollouts if rollout.episode]
    if not episodes:
        return {}
    calls = sum(episode.calls for episode in episodes)
    return {
        "turns": _mean(episode.turns for episode in episodes),
        "tool_calls": calls / len(episodes),
        "tool_failures": sum(episode.failures for episode in episodes) / max(calls, 1),
        "observation_tokens": _mean(len(r.tokens) - r.length for r in rollouts),
        "out_of_turns": _mean(episode.ending == "turns" for episode in episodes),
        "out_of_observations": _mean(episode.ending == "observations" for episode in episodes),
    }


def _only_reward(rollouts: Rollouts, rewards: list[float]) -> Metrics:
    """Return the mean of a reward that is the total, and so is not among the extras."""
    verifier = rollouts.generator.verifier
    if isinstance(verifier, Rewards) and verifier.weights == [1]:
        return {f"rewards/{verifier.names[0]}": _mean(rewards)}
    return {}


def _extras(rollouts: Sequence[Rollout]) -> Metrics:
    numbers = defaultdict(list)
    for rollout in rollouts:
        for name, value in rollout.extras.items():
            if isinstance(value, Real | np.bool_) and np.isfinite(float(value)):
                numbers[f"rewards/{name}"].append(float(value))
    return {name: _mean(values) for name, values in numbers.items()}


def _mean(values: Iterable[float | np.floating]) -> float | None:
    listed = list(map(float, values))
    return float(np.mean(listed)) if listed else None
