"""Finding the checkpoint to resume from, and checking that the run's inputs are unchanged."""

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
    """Where a run starts: its newest checkpoint, or step 0 for a new run.

    The constructor compares the model, data and code with those that the run began with, and raises
    InputError if the run cannot continue with them.
    """

    def __init__(self, config: TrainConfig, folder: RunFolder, prepared: Prepared) -> None:
        self.config, self.folder = config, folder
        method, runtime, _, reference = prepared
        self.checkpoints = Checkpoints(folder, config.keep_checkpoints)
        self.checkpoint = self.checkpoints.newest_intact()
        self.user_parts = {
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
            | (runtime.toolbox.code if runtime.toolbox else {})
            | {name: code.value for name, code in self.user_parts.items()},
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
            self.inputs, edits = distributed.once(self._check_inputs)(earlier, needs_base)
            self.changes += [{"setting": "inputs.edited", "from": None, "to": e} for e in edits]
            self.regrades = bool(edits) or self.inputs.grading != earlier.grading
        elif self.checkpoint and self.progress.step < config.steps:
            # A run of format 1 has no inputs. Its new evaluations must not meet older verdicts.
            revision = runtime.rewards.conditions.get("verifier_revision")
            stored = (each.protocol.get("verifier_revision") for each in folder.evaluations())
            self.regrades |= any(each not in (None, revision) for each in stored)

    def close(self) -> None:
        """Record that what the user's parts did to their own state in this run is not an edit."""
        for code in self.user_parts.values():
            code.close()

    def _progress_at(self, checkpoint: Path) -> Progress:
        saved = self.checkpoints.read_progress(checkpoint)
        check_problems(self.folder.path, saved.data_fingerprint.split(), self.inputs.problems)
        if saved.step > self.config.steps:
            raise InputError(f"--steps {self.config.steps}: the run is at step {saved.step}.")
        return saved

    def _check_inputs(self, earlier: Inputs, needs_base: bool) -> tuple[Inputs, list[str]]:
        """Return the inputs to store, and the edits that --accept-changes has allowed."""
        config, run, inputs = self.config, self.folder.path, self.inputs
        check_problems(run, earlier.problems, inputs.problems)
        # A full checkpoint can resume even if the base model has changed, unless the run uses it.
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
