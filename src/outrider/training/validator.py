"""The held-out sets during a run: evaluating them, and acting on what they show."""

import json
from collections.abc import Iterator, Mapping

from outrider import distributed
from outrider.config import TrainConfig
from outrider.errors import InputError
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.finding import judge
from outrider.models.policy import Policy
from outrider.models.reference import ReferenceModel
from outrider.rollouts.runtime import Runtime
from outrider.runs.folder import REFERENCE_STEP, RunFolder
from outrider.storage import FORMAT_VERSION, read_json, shared_folder
from outrider.training.callbacks import levelled_off

BEST_FILE = "best.json"


class Validator:
    def __init__(self, config: TrainConfig, runtime: Runtime, folder: RunFolder) -> None:
        self.config, self.runtime, self.folder, self.display = (
            config,
            runtime,
            folder,
            runtime.display,
        )
        self.alarmed: set[str] = set()
        if config.keep_best and config.keep_best > (
            most := runtime.eval_sets[0].protocol.samples or 0
        ):
            raise InputError(
                f"--keep-best {config.keep_best} needs more than {most} --eval-samples."
            )
        self.models: Mapping[int, str | None] = {}
        """Fingerprints of the models that are evaluated before training, by their step."""

    def is_evaluated(self, step: int) -> bool:
        done = {each.dataset for each in self.folder.evaluations() if each.step == step}
        return done >= {each.name for each in self.runtime.eval_sets}

    def regrade(self) -> None:
        """Every stored evaluation whose samples have been kept."""
        numbers = {each.name: number for number, each in enumerate(self.runtime.eval_sets)}
        for evaluation in self.folder.evaluations():
            number, step = numbers[evaluation.dataset], evaluation.step
            collector = self.runtime.collector(number, step, self.folder)
            if distributed.once(collector.file.path.exists)():
                self.runtime.rewards.state.global_step = max(step, 0)
                collector.regrade(
                    self.runtime.eval_sets[number], step, self.runtime.held_out[number]
                )
                self.display.say(f"{evaluation.when}  {evaluation.dataset}  graded again")

    def evaluate(self, step: int) -> Iterator[Evaluation]:
        """The sets that have no evaluation at this step yet."""
        done = {each.dataset for each in self.folder.evaluations() if each.step == step}
        for number, eval_set in enumerate(self.runtime.eval_sets):
            if eval_set.name not in done:
                responder = self.runtime.responder(number, model=self.models.get(step) or "")
                collector = self.runtime.collector(number, step, self.folder)
                evaluation = collector.evaluate(eval_set, step, responder)
                self.display.evaluation(evaluation)
                self._warn_of_collapse(eval_set.name, step)
                yield evaluation

    def evaluate_reference(self, reference: ReferenceModel) -> None:
        """It stands before the start, so that every later evaluation is held against it."""
        if not self.is_evaluated(REFERENCE_STEP):
            sampler = self.runtime.sampler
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
                distributed.once((staging / BEST_FILE).write_text)(json.dumps(facts))

    @distributed.once
    def _best_so_far(self) -> float:
        record = self.folder.best / BEST_FILE
        best = read_json(record) if record.exists() else {"step": 0}
        if not best["step"] and len(self._of_first_set()) == 1:  # the run may have started anew
            return -1.0
        # Its evaluation may have been graded again since.
        same = (
            e.pass_at.get(best.get("k", 0)) for e in self._of_first_set() if e.step == best["step"]
        )
        return next(filter(None, same), best.get("pass_at_k", -1.0))

    def levelled_off(self) -> bool:
        config, evaluations = self.config, self._of_first_set()
        scores = [each.pass_at[1] for each in evaluations if each.pass_at]
        if stop := bool(config.patience) and levelled_off(
            scores, config.patience, config.least_gain
        ):
            self.display.say(f"Stopping: pass@1 on {evaluations[0].dataset} has levelled off")
        return stop

    def reached_goal(self) -> bool:
        goal, last = self.config.stop_at, self._of_first_set()[-1]
        if stop := goal is not None and last.step > 0 and last.pass_at.get(1, -1) >= goal:
            self.display.say(f"Stopping: pass@1 on {last.dataset} has reached {goal:.1%}")
        return stop

    def _of_first_set(self) -> list[Evaluation]:
        name = self.runtime.eval_sets[0].name
        return [e for e in self.folder.evaluations() if e.dataset == name and e.step >= 0]

    @distributed.once
    def _warn_of_collapse(self, name: str, step: int) -> None:
        with self.display.tolerating("The check for collapse"):
            self._check_for_collapse(name, step)

    def _check_for_collapse(self, name: str, step: int) -> None:
        series = self.folder.history().by_set.get(name, [])
        if len(series) < 2 or not step or name in self.alarmed or not series[0].shared(series[-1]):
            return
        planned = -(-self.config.steps // (self.config.eval_every or self.config.steps))
        if self.config.eval_every_tokens:
            planned += (self.config.total_tokens or 0) // self.config.eval_every_tokens
        looks = planned * len(self.runtime.eval_sets)
        comparison = series[0].compared(series[-1], looks, every_k=False)
        if comparison.fell:
            self.alarmed.add(name)
            finding = judge(comparison)
            self.display.warn(
                f"Step {step}: {finding.name} on {name}. {finding.meaning} {finding.evidence}"
            )
