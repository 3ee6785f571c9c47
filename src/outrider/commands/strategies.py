"""`outrider strategies`."""

from outrider.config import StrategiesConfig
from outrider.explore.psra.discovery import Discovery
from outrider.explore.psra.repertoire import Repertoire
from outrider.models.frozen_base import FrozenBase
from outrider.models.source import inspect_model
from outrider.problems.reading import read_training
from outrider.report.strategies import write_strategies
from outrider.runs.display import Display
from outrider.runs.folder import RunFolder
from outrider.workbench import Workbench
from outrider.workshop import Workshop


def run_discovery(config: StrategiesConfig, folder: RunFolder) -> Repertoire:
    display = Display(config.quiet)
    bench = Workbench(
        config,
        inspect_model(config.model, config.revision),
        display,
        read_training(config.data, config),
    )
    with bench.running():
        workshop = Workshop(bench, FrozenBase(bench.load_policy(config.temperature)), folder)
        discovery = Discovery(workshop, config.discovery, folder.path)
        folder.write_config(config)
        repertoire = discovery.run()
    write_strategies(repertoire, folder.path, display)
    return repertoire
