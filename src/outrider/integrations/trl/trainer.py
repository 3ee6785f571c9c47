"""TRL's `GRPOTrainer`, with the advantages of an Outrider method."""

import copy
import json
import logging
from numbers import Real
from pathlib import Path
from typing import Any

from trl import GRPOConfig, GRPOTrainer

from outrider.algorithms.instances import without_instances
from outrider.algorithms.method import Method
from outrider.algorithms.registry import PARTS, find_parts, table_name
from outrider.algorithms.settings import train_config
from outrider.errors import InputError
from outrider.integrations.limits import RAGGED
from outrider.integrations.trl.credit import Credit
from outrider.integrations.trl.scoring import Grader, as_keywords, recording
from outrider.storage import write_atomically

logger = logging.getLogger(__name__)

STATE_FILE = "outrider_method.json"
TRLS_OWN = {
    "gspo": 'importance_sampling_level="sequence"',
    "cispo": 'loss_type="cispo"',
}
LOSS_TYPES = {
    "sequence": ("grpo", "sapo"),
    "token": ("dapo", "bnpo", "cispo", "vespo"),
    "max-length": ("dr_grpo",),
}
"""The values of TRL's `loss_type` that have each of our loss averages."""
UNSUPPORTED_HOOKS = {
    "explore": "decides which rollouts to sample",
    "extend": "adds groups of its own",
    "revise": "changes the batch",
    "start": "needs Outrider's own sampler and run folder",
}


class OutriderGRPOTrainer(GRPOTrainer):
    """A `GRPOTrainer` whose advantages come from `method`, such as "maxrl+edas" or "bbg".

    Sampling, the loss and the optimiser stay TRL's. `method_settings` holds a table for each part,
    as in `{"edas": {"alpha": 0.2}}`. `verdict_from` and `verdict_threshold` say which responses are
    correct, unless there is one reward and it gives only 0 and 1. All other arguments are TRL's.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        *others: Any,
        method: Any = "graded-maxrl",
        method_settings: dict[str, dict[str, Any]] | None = None,
        verdict_from: Any = None,
        verdict_threshold: float | None = None,
        **keywords: Any,
    ) -> None:
        # Checked first, so that a mistake is reported before the model loads.
        built = _method(method, method_settings or {}, args or GRPOConfig)
        super().__init__(model, reward_funcs, args, *others, **keywords)
        needed_by = next(iter(built.needing_verdicts()), None)
        self.credit = Credit(built, Grader(self, verdict_from, verdict_threshold, needed_by))
        self._warned: set[str] = set()
        for name, part in built.parts.items():
            average = part.defaults.get("loss", {}).get("average")
            if average and self.loss_type not in LOSS_TYPES[average]:
                self._warn(
                    f'{name} is meant for loss_type="{LOSS_TYPES[average][0]}", and this run has '
                    f'"{self.loss_type}".'
                )

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Any]:
        mode = "train" if self.model.training else "eval"
        with recording(self) as scored:
            output = super()._generate_and_score_completions(inputs)
        if mode == "train":
            advantages, metrics = self.credit.assign(scored, self.num_generations)
            for warning in self.credit.warnings():
                self._warn(warning)
        else:  # on a copy, so that an evaluation leaves no trace in training
            credit = copy.deepcopy(self.credit)
            advantages, metrics = credit.assign(scored, self.num_generations_eval)

        own = len(output["advantages"])
        start = self.accelerator.process_index * own
        output["advantages"] = output["advantages"].new_tensor(advantages[start : start + own])
        logged = self._logs["advantages"]
        for _ in range(min(len(logged), len(advantages))):
            logged.pop()
        logged.extend(advantages)
        for name, value in metrics.items():
            if isinstance(value, Real):
                self._metrics[mode][f"outrider/{name}"].append(float(value))
        return output

    def _warn(self, warning: str) -> None:
        if warning not in self._warned and self.accelerator.is_main_process:
            self._warned.add(warning)
            logger.warning(warning)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            write_atomically(folder / STATE_FILE, json.dumps(self.credit.state_dict()))
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        file = Path(checkpoint, STATE_FILE)
        state = json.loads(file.read_text()) if file.exists() else {"parts": {}}
        if state["parts"].keys() != self.credit.method.parts.keys():
            self._warn(f"{checkpoint} was trained with another method, so this one starts afresh.")
            return
        self.credit.load_state_dict(state)


def _method(method: Any, settings: dict[str, Any], args: Any) -> Method:
    """Build the method, or say why TRL cannot run it."""
    parts = find_parts(without_instances({"method": method})["method"])
    for name, part in parts.items():
        reasons = [why for hook, why in UNSUPPORTED_HOOKS.items() if part.does(hook)]
        if part.drops_unmixed:
            reasons.append("drops groups from the batch")
        if reasons:
            raise InputError(
                f"{name} cannot run inside TRL: it {RAGGED.get(name, reasons[0])}, and "
                f"GRPOTrainer trains on exactly num_generations new completions of each prompt. "
                f"Use outrider.train."
            )
        if part.does("loss"):
            advice = f"Set {TRLS_OWN[name]} in GRPOConfig" if name in TRLS_OWN else "Leave it out"
            raise InputError(f"{name} is a loss, and the loss stays TRL's. {advice}.")
    for name in "scale_rewards", "multi_objective_aggregation":
        if getattr(args, name) != getattr(GRPOConfig, name):
            raise InputError(f"`method` gives the advantages, so {name} has no effect. Remove it.")
    for name in settings.keys() - map(table_name, [*parts, *PARTS]):
        raise InputError(f"method_settings has {name}, which is not a part of the method.")
    # With this average a sample's weight is its group's. TRL applies its own average afterwards.
    fixed = {"model": "-", "data": "-", "out": "-", "loss": {"average": "token"}}
    fixed |= {"method": method, "group_size": args.num_generations}
    if args.max_completion_length:
        fixed["max_new_tokens"] = args.max_completion_length
    with as_keywords():
        return Method(train_config(None, settings | fixed))
