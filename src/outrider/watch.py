"""The held-out sets during a run: evaluating them, and acting on what they show."""

import json
from collections.abc import Iterator

from outrider import ranks
from outrider.callbacks import levelled_off
from outrider.config import TrainConfig
from outrider.errors import InputError
from outrider.measure.comparison import compare
from outrider.measure.evaluation import Evaluation
from outrider.measure.verdict import judge
from outrider.models.frozen_base import FrozenBase
from outrider.models.policy import Policy
from outrider.problems.overlap import overlap
from outrider.runs.folder import REFERENCE_STEP, RunFolder
from outrider.runs.storage import FORMAT_VERSION, shared_folder
from outrider.workbench import Workbench

BEST_FILE = "best.json"


class Watch:
    def __init__(self, config: TrainConfig, bench: Workbench, folder: RunFolder) -> None:
        self.config, self.bench, self.folder, self.display = config, bench, folder, bench.display
        self.alarmed: set[str] = set()
        if config.keep_best and config.keep_best > (
            most := bench.eval_sets[0].protocol.samples or 0
        ):
            raise InputError(
                f"--keep-best {config.keep_best} needs more than {most} --eval-samples."
            )
        held_out = [item for each in bench.eval_sets for item in each.reading.items]
        trained_on = set(map(id, overlap(held_out, bench.training.items)))
        for each in bench.eval_sets:
            if seen := sum(id(item) in trained_on for item in each.reading.items):
                self.display.warn(
                    f"{seen} of the {len(each.reading.items)} problems of {each.name} are also "
                    f"trained on, so its pass@k is not held out."
                )

    def evaluate(self, step: int) -> Iterator[Evaluation]:
        """The sets that have no evaluation at this step yet."""
        done = {each.dataset for each in self.folder.evaluations() if each.step == step}
        for number, eval_set in enumerate(self.bench.eval_sets):
            if eval_set.name not in done:
                evaluation = self.bench.evaluate(number, step, self.folder)
                self.display.evaluation(evaluation)
                self._warn_of_collapse(eval_set.name, step)
                yield evaluation

    def evaluate_reference(self, reference: FrozenBase) -> None:
        """It stands before the start, so that every later evaluation is held against it."""
        done = sum(each.step == REFERENCE_STEP for each in self.folder.evaluations())
        if done < len(self.bench.eval_sets):
            sampler = self.bench.sampler
            policy, sampler.policy = sampler.policy, reference.load()
            list(self.evaluate(REFERENCE_STEP))
            sampler.policy = policy

    def keep_if_best(self, step: int, policy: Policy) -> None:
        if not (k := self.config.keep_best):
            return
        score = self._of_first_set()[-1].pass_at[k]
        if score > self._best_so_far():
            facts = {"format_version": FORMAT_VERSION, "step": step, "k": k, "pass_at_k": score}
            with shared_folder(self.folder.best) as staging:
                policy.save_whole(staging)
                ranks.once((staging / BEST_FILE).write_text)(json.dumps(facts))

    @ranks.once
    def _best_so_far(self) -> float:
        record = self.folder.best / BEST_FILE
        return json.loads(record.read_text())["pass_at_k"] if record.exists() else -1.0

    def levelled_off(self) -> bool:
        config, evaluations = self.config, self._of_first_set()
        scores = [each.pass_at[1] for each in evaluations]
        if stop := bool(config.patience) and levelled_off(
            scores, config.patience, config.least_gain
        ):
            self.display.say(f"Stopping: pass@1 on {evaluations[0].dataset} has levelled off")
        return stop

    def reached_goal(self) -> bool:
        goal, last = self.config.stop_at, self._of_first_set()[-1]
        if stop := goal is not None and last.step > 0 and last.pass_at[1] >= goal:
            self.display.say(f"Stopping: pass@1 on {last.dataset} has reached {goal:.1%}")
        return stop

    def _of_first_set(self) -> list[Evaluation]:
        name = self.bench.eval_sets[0].name
        return [e for e in self.folder.evaluations() if e.dataset == name and e.step >= 0]

    @ranks.once
    def _warn_of_collapse(self, name: str, step: int) -> None:
        first, *later = self.folder.history().by_set[name]
        if not later or not step or name in self.alarmed:
            return
        planned = -(-self.config.steps // (self.config.eval_every or self.config.steps))
        if self.config.eval_every_tokens:
            planned += (self.config.total_tokens or 0) // self.config.eval_every_tokens
        looks = planned * len(self.bench.eval_sets)
        comparison = compare(first.tally(), later[-1].tally(), looks, every_k=False)
        if comparison.fell:
            self.alarmed.add(name)
            finding = judge(comparison)
            self.display.warn(
                f"Step {step}: collapsing on {name}. {finding.meaning} {finding.evidence}"
            )
