"""`outrider strategies`."""

from contextlib import closing
from pathlib import Path
from typing import Any

from outrider.algorithms.context import MethodContext
from outrider.algorithms.psra.config import StrategiesConfig
from outrider.algorithms.psra.discovery import Discovery
from outrider.algorithms.psra.page import write_strategies
from outrider.algorithms.psra.repertoire import Repertoire
from outrider.config.commands import Command
from outrider.config.sampling import SamplingParams
from outrider.data.dataset import read_training
from outrider.runs.folder import RunFolder
from outrider.runs.invocation import invocation
from outrider.runs.settings import command_config
from outrider.user_code.references import restoring_import_path


@restoring_import_path()
def find_strategies(config: str | Path | None = None, /, **settings: Any) -> Repertoire:
    """Find and certify a model's strategies, for --method psra."""
    checked = command_config(StrategiesConfig, config, settings)
    folder = RunFolder(checked.out)
    with invocation(checked), folder.claimed(checked):
        from outrider.models.reference import ReferenceModel
        from outrider.models.source import inspect_model
        from outrider.rollouts.runtime import Runtime

        source = inspect_model(checked.model, checked.revision)
        dataset = read_training(checked.data, checked)
        runtime = Runtime(checked, source, [(dataset, checked.max_new_tokens)])
        with closing(runtime.rewards):
            params = SamplingParams(
                temperature=checked.temperature, max_new_tokens=checked.max_new_tokens
            )
            context = MethodContext(runtime, ReferenceModel(runtime.load_policy()), folder, params)
            discovery = Discovery(context, checked.discovery, folder.path)
            folder.write_config(checked.model_copy(update=runtime.choices()))
            repertoire = discovery.run()
        write_strategies(repertoire, folder.path)
    return repertoire


STRATEGIES = Command(
    find_strategies, StrategiesConfig, "[CONFIG.toml] --model M --data D --out DIR"
)
