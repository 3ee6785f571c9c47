"""Validation during a run: evaluating the held-out sets, and acting on the results."""

import json
import logging
from collections.abc import Iterator

from outrider import console, distributed
from outrider.config.training import TrainConfig
from outrider.evaluation.evaluation import Evaluation
from outrider.evaluation.evaluator import Evaluator, Responder
from outrider.evaluation.finding import judge
from outrider.evaluation.tables import show_evaluation
from outrider.models.policy import Policy
from outrider.runs.folder import REFERENCE_STEP, RunFolder
from outrider.runs.inputs import Inputs
from outrider.storage import FORMAT_VERSION, read_json, shared_folder
from outrider.training.callbacks import levelled_off
from outrider.training.preparation import Prepared

logger = logging.getLogger(__name__)

BEST_FILE = "best.json"


class Validator:
    """Evaluates a run's held-out sets, keeps its best model, and says when to stop early."""

    def __init__(
        self, config: TrainConfig, prepared: Prepared, folder: RunFolder, inputs: Inputs
    ) -> None:
        self.config, self.folder = config, folder
        self.runtime, self.eval_sets = prepared.runtime, prepared.eval_sets
        self.models = {0: inputs.model, REFERENCE_STEP: inputs.reference}
        """Fingerprints of the models that are evaluated before training, by their step."""
        self.warned: set[str] = set()

    def missing(self, step: int) -> list[int]:
        """Return the indices of the sets that have no evaluation at this step yet."""
        done = {each.dataset for each in self.folder.evaluations() if each.step == step}
        return [number for number, each in enumerate(self.eval_sets) if each.name not in done]

    def evaluate(self, step: int, policy: Policy) -> Iterator[Evaluation]:
        """Evaluate the policy on the sets that are missing at this step."""
        for number in self.missing(step):
            eval_set, problems = self.eval_sets[number], self.runtime.problem_sets[1 + number]
            responder = Responder.of_model(self.runtime, problems, "", self.models.get(step) or "")
            self.runtime.update_weights(policy, eval_set.params)
            evaluation = self._evaluator(number, step).evaluate(eval_set, step, responder)
            self.runtime.sampler.sleep()
            self.folder.record_evaluation(evaluation)
            show_evaluation(evaluation)
            self._warn_of_collapse(eval_set.name, step)
            yield evaluation

    def regrade(self) -> None:
        """Grade every stored evaluation again, if its samples have been kept."""
        if self.runtime.rewards.read_environments:
            logger.warning(
                "The stored evaluations keep their grades, since the rewards may read the "
                "environments, which are not stored."
            )
            return
        names = [each.name for each in self.eval_sets]
        for old in self.folder.evaluations():
            number = names.index(old.dataset)
            eval_set, evaluator = self.eval_sets[number], self._evaluator(number, old.step)
            if distributed.once(evaluator.file.path.exists)():
                self.runtime.rewards.state.global_step = max(old.step, 0)
                evaluator.regrade(self.runtime.problem_sets[1 + number])
                conditions, caveats = eval_set.conditions(self.config), eval_set.all_caveats()
                self.folder.record_evaluation(
                    evaluator.conclude(old.dataset, old.step, conditions, caveats)
                )
                logger.info(f"{old.when}  {old.dataset}  graded again")

    def _evaluator(self, number: int, step: int) -> Evaluator:
        file, items = self.folder.sample_file(step, number), self.eval_sets[number].dataset.items
        return Evaluator(self.config, self.runtime.rewards, file, items)

    def keep_if_best(self, step: int, policy: Policy) -> None:
        """With --keep-best, save the policy if its pass@k on the first set is the best so far."""
        if not (k := self.config.keep_best):
            return
        score = self._first_set_evaluations()[-1].pass_at[k]
        if score > self._best_so_far():
            record = {"format_version": FORMAT_VERSION, "step": step, "k": k, "pass_at_k": score}
            with shared_folder(self.folder.best) as staging:
                policy.save_unsharded(staging)
                distributed.once((staging / BEST_FILE).write_text)(json.dumps(record))

    @distributed.once
    def _best_so_far(self) -> float:
        record = self.folder.best / BEST_FILE
        best = read_json(record) if record.exists() else {"step": 0}
        if not best["step"] and len(self._first_set_evaluations()) == 1:
            return -1.0  # the run may have started anew
        # The stored evaluation comes first, because it may have been graded again since.
        for each in self._first_set_evaluations():
            if each.step == best["step"] and best.get("k") in each.pass_at:
                return each.pass_at[best["k"]]
        return best.get("pass_at_k", -1.0)

    def levelled_off(self) -> bool:
        """Whether pass@1 on the first set has not improved for --patience evaluations."""
        config, evaluations = self.config, self._first_set_evaluations()
        scores = [each.pass_at[1] for each in evaluations if each.pass_at]
        stop = bool(config.patience) and levelled_off(scores, config.patience, config.least_gain)
        if stop:
            logger.info(f"Stopping: pass@1 on {evaluations[0].dataset} has levelled off")
        return stop

    def reached_goal(self) -> bool:
        """Whether pass@1 on the first set has reached --stop-at."""
        goal, last = self.config.stop_at, self._first_set_evaluations()[-1]
        stop = goal is not None and last.step > 0 and last.pass_at.get(1, -1) >= goal
        if stop:
            logger.info(f"Stopping: pass@1 on {last.dataset} has reached {goal:.1%}")
        return stop

    def _first_set_evaluations(self) -> list[Evaluation]:
        name = self.eval_sets[0].name
        return [e for e in self.folder.evaluations() if e.dataset == name and e.step >= 0]

    @distributed.once
    @console.tolerating("The check for collapse")
    def _warn_of_collapse(self, name: str, step: int) -> None:
        series = self.folder.history().by_set.get(name, [])
        if len(series) < 2 or not step or name in self.warned or not series[0].shared(series[-1]):
            return
        planned = -(-self.config.steps // (self.config.eval_every or self.config.steps))
        if self.config.eval_every_tokens:
            planned += (self.config.total_tokens or 0) // self.config.eval_every_tokens
        looks = planned * len(self.eval_sets)
        comparison = series[0].compared(series[-1], looks, every_k=False)
        if comparison.fell:
            self.warned.add(name)
            finding = judge(comparison)
            logger.warning(
                f"Step {step}: {finding.name} on {name}. {finding.meaning} {finding.evidence}"
            )
