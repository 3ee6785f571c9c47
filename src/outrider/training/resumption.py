"""Where a run goes on from, once it is known to have the inputs that it began with."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from outrider import distributed
from outrider.config.training import TrainConfig
from outrider.errors import InputError
from outrider.runs.checkpoints import Checkpoints, Progress
from outrider.runs.folder import RunFolder
from outrider.runs.inputs import Inputs, check_base, check_problems
from outrider.runs.paths import anchored
from outrider.training.preparation import Prepared
from outrider.user_code.fingerprint import CodeFingerprint
from outrider.user_code.references import is_users


class Resumption:
    """Compares a run's folder with what it has been given. A new run starts from step 0."""

    def __init__(self, config: TrainConfig, folder: RunFolder, prepared: Prepared) -> None:
        self.config, self.folder = config, folder
        method, runtime, _, reference = prepared
        self.checkpoints = Checkpoints(folder, config.keep_checkpoints)
        self.checkpoint = self.checkpoints.newest_whole()
        self.own_parts = {
            type(part).__name__: CodeFingerprint(type(part))
            for part in method.parts.values()
            if is_users(type(part))
        }
        sets = runtime.problem_sets
        self.inputs = Inputs(
            model=runtime.source.fingerprint(),
            reference=reference.fingerprint() if reference else None,
            problems=[each.fingerprint() for each in sets],
            columns=[each.columns_fingerprint() for each in sets],
            code=runtime.rewards.conditions["reward_code"]
            | {name: code.value for name, code in self.own_parts.items()},
            grading=runtime.rewards.fingerprint,
        )
        self.progress = Progress(0, 0, method.state_dict(), " ".join(self.inputs.problems))
        if self.checkpoint:
            self.progress = self._progress_at(self.checkpoint)
            method.load_state_dict(self.progress.method)
        self.changes: list[dict[str, Any]] = folder.changed_settings(config)
        self.regrades = any(row["setting"].startswith("verdict_") for row in self.changes)
        """Whether the stored evaluations must be graded again."""
        if folder.has_trained() and (earlier := distributed.once(Inputs.read)(folder.path)):
            needs_base = any(part.needs_base for part in method.parts.values())
            self.inputs, edits = distributed.once(self._since)(earlier, needs_base)
            self.changes += [{"setting": "inputs.edited", "from": None, "to": e} for e in edits]
            self.regrades = bool(edits) or self.inputs.grading != earlier.grading

    def close(self) -> None:
        for code in self.own_parts.values():
            code.close()

    def _progress_at(self, checkpoint: Path) -> Progress:
        saved = self.checkpoints.read_progress(checkpoint)
        check_problems(self.folder.path, saved.data_fingerprint.split(), self.inputs.problems)
        if saved.step > self.config.steps:
            raise InputError(f"--steps {self.config.steps}: the run is at step {saved.step}.")
        return saved

    def _since(self, earlier: Inputs, needs_base: bool) -> tuple[Inputs, list[str]]:
        """The inputs to store, and the edits that are let pass."""
        config, run, inputs = self.config, self.folder.path, self.inputs
        check_problems(run, earlier.problems, inputs.problems)
        # A checkpoint of all the weights does not depend on what has become of its base.
        uses_base = needs_base or config.lora.rank or (config.loss.kl and not config.reference)
        same_name = anchored({"model": config.model})["model"] == self.folder.settings()["model"]
        if uses_base or not (self.checkpoint and same_name):
            check_base(run, config.model, inputs.model, "--model")
        if inputs.reference != earlier.reference:
            raise InputError(f"Cannot resume {run}: the weights of --reference have changed.")
        if (edits := inputs.edits_since(earlier)) and not config.accept_changes:
            raise InputError(
                f"Cannot resume {run}: {' and '.join(edits)} changed since it began. To go on all "
                f"the same, add --accept-changes, which grades its stored evaluations again."
            )
        return replace(inputs, model=earlier.model), edits
