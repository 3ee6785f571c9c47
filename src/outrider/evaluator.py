"""`outrider eval`."""

from contextlib import nullcontext

from outrider.config import EvalConfig
from outrider.measure.evaluation import Evaluation
from outrider.runs.folder import RunFolder
from outrider.workbench import Workbench


def run_evaluation(config: EvalConfig) -> list[Evaluation]:
    folder = RunFolder(config.out) if config.out else None
    with folder.claimed(config) if folder else nullcontext():
        bench = Workbench(config, train=[], held_out=config.data, limit=config.limit)
        bench.load_policy()
        if folder:
            folder.write_config(config)
        with bench.running():
            sets = range(len(bench.eval_sets))
            evaluations = [bench.evaluate(number, config.samples, 0, folder) for number in sets]
    bench.display.results(evaluations)
    return evaluations
