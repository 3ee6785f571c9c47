"""An advantage estimator with the signature that verl's registry expects."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from outrider import functional
from outrider.errors import InputError, NoVerdicts
from outrider.integrations.verl.error_classes import NO_CLASS, read_scores
from outrider.integrations.verl.settings import Settings
from outrider.types import Floats, Ints, is_binary

Bools = NDArray[np.bool_]


class Estimator:
    """Computes the advantages of the method that `algorithm.outrider` names.

    BBG's weight on a problem's loss is multiplied into that problem's advantages.
    """

    def __init__(self) -> None:
        self.baseline = 0.0
        """REINFORCE's moving average."""
        self.seen: set[float] = set()
        """The rewards so far, in a run that takes them for verdicts."""

    def __call__(
        self,
        token_level_rewards: Tensor,
        response_mask: Tensor,
        index: Sequence[Hashable],
        config: Any = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """Return each token's advantage, twice: verl takes the second as the returns."""
        config = config or {}
        settings = Settings.read(config.get("outrider") or {})
        if settings.needs_verdicts and config.get("use_kl_in_reward"):
            raise InputError(
                "With algorithm.use_kl_in_reward the rewards no longer say which responses are "
                "correct. Use actor_rollout_ref.actor.use_kl_loss instead."
            )
        rewards, classes = read_scores(token_level_rewards.detach().cpu().double().sum(-1).numpy())
        groups = _groups(index, np.isfinite(rewards), response_mask.any(-1).cpu().numpy())
        advantages = np.zeros(len(rewards))
        if groups:
            self._fill(advantages, groups, rewards, classes, settings)
        per_token = torch.as_tensor(advantages).to(token_level_rewards)[:, None] * response_mask
        return per_token, per_token

    def _fill(
        self, out: Floats, groups: list[Ints], rewards: Floats, classes: Ints, settings: Settings
    ) -> None:
        options, sizes = settings.options, list(map(len, groups))
        correct = self._verdicts(rewards, np.concatenate(groups), settings)
        _check_group_size(max(sizes), settings)
        weights: Floats = np.ones(len(groups))
        if "bbg" in options:
            successes = [int(correct[rows].sum()) for rows in groups]
            weights = functional.gate_weights(successes, sizes, **options["bbg"])
        for rows, weight in zip(groups, weights, strict=True):
            advantages = self._estimate(rewards[rows], correct[rows], settings)
            if "edas" in options:
                advantages = _shaped(advantages, correct[rows], classes[rows], options["edas"])
            out[rows] = advantages * weight
        if "reinforce" in options:
            self.baseline = functional.reinforce_baseline(
                self.baseline, (rewards[rows] for rows in groups), **options["reinforce"]
            )

    def _verdicts(self, rewards: Floats, used: Ints, settings: Settings) -> Bools:
        if settings.threshold is not None:
            # The rewards are float32, in which 0.7 is just below the float64 0.7.
            return rewards.astype(np.float32) >= np.float32(settings.threshold)
        if settings.needs_verdicts:
            seen = self.seen | set(rewards[used].tolist())
            if not is_binary(seen):
                shown = ", ".join(f"{value:g}" for value in sorted(seen)[:6])
                raise NoVerdicts(
                    f"The method needs to know which responses are correct, and the rewards "
                    f"({shown}) are not just 0 and 1. Name the lowest correct one with "
                    f"+algorithm.outrider.verdict_threshold=VALUE."
                )
            self.seen = seen
        return rewards == 1

    def _estimate(self, rewards: Floats, correct: Bools, settings: Settings) -> Floats:
        options = settings.options[settings.estimator]
        match settings.estimator:
            case "grpo":
                return functional.grpo_advantages(rewards)
            case "dr-grpo":
                return functional.dr_grpo_advantages(rewards)
            case "rloo":
                return functional.rloo_advantages(rewards)
            case "reinforce":
                return functional.reinforce_advantages(rewards, self.baseline)
            case "w-reinforce":
                return functional.w_reinforce_advantages(correct, **options)
            case "pass-at-k":
                return functional.pass_at_k_advantages(correct, **options)
            case "graded-maxrl" if settings.threshold is not None:
                return functional.graded_maxrl_advantages(rewards, correct)
            case _:  # maxrl, or graded-maxrl with binary rewards
                return functional.maxrl_advantages(correct)


def _groups(index: Sequence[Hashable], scored: Bools, has_tokens: Bools) -> list[Ints]:
    """Return the scored rows of each prompt. verl reorders rows, and may add a group of padding."""
    by_prompt = defaultdict(list)
    for row in np.flatnonzero(scored).tolist():
        by_prompt[index[row]].append(row)
    return [np.array(rows) for rows in by_prompt.values() if has_tokens[rows].any()]


def _check_group_size(size: int, settings: Settings) -> None:
    """Refuse settings under which no group of this size could have an advantage."""
    options = settings.options
    if "bbg" in options and not functional.gate_weights([0], [size], **options["bbg"]).any():
        raise InputError("algorithm.outrider.bbg.threshold would gate every problem.")
    if "pass-at-k" in options:
        one_success = np.arange(size) == 0
        if not functional.pass_at_k_advantages(one_success, **options["pass-at-k"]).any():
            raise InputError(f"rollout.n ({size}) must exceed algorithm.outrider.pass_at_k.k.")


def _shaped(advantages: Floats, correct: Bools, classes: Ints, options: dict[str, Any]) -> Floats:
    if (classes[~correct] == NO_CLASS).any():
        raise InputError(
            "edas needs each wrong response's error class. Have the reward function return "
            "outrider.integrations.verl.wrong_score(error_class) for it, and add no penalty to "
            "that."
        )
    return functional.shape_advantages(advantages, correct, classes.tolist(), **options)
