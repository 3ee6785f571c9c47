"""`outrider strategies`."""

from outrider.algorithms.context import MethodContext
from outrider.algorithms.psra.discovery import Discovery
from outrider.algorithms.psra.page import write_strategies
from outrider.algorithms.psra.repertoire import Repertoire
from outrider.config import StrategiesConfig
from outrider.console import Display
from outrider.data.dataset import read_training
from outrider.models.reference import ReferenceModel
from outrider.models.source import inspect_model
from outrider.rollouts.runtime import Runtime
from outrider.runs.folder import RunFolder


def run_discovery(config: StrategiesConfig, folder: RunFolder) -> Repertoire:
    display = Display(config.quiet)
    runtime = Runtime(
        config,
        inspect_model(config.model, config.revision),
        display,
        read_training(config.data, config),
    )
    with runtime.running():
        context = MethodContext(
            runtime, ReferenceModel(runtime.load_policy(config.temperature)), folder
        )
        discovery = Discovery(context, config.discovery, folder.path)
        folder.write_config(config)
        repertoire = discovery.run()
    write_strategies(repertoire, folder.path, display)
    return repertoire
