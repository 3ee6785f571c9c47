"""One side of a comparison, in a process of its own so that its time and memory are its own."""

import importlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from workloads import Workload


@dataclass
class Result:
    start_up_seconds: float
    peak_gb: float
    warm_up: dict
    steps: list[dict]

    def ms_per_token(self, key: str = "seconds") -> float:
        return statistics.median(self._of_steps(key))

    def spread(self, key: str, digits: int = 2) -> str:
        each = self._of_steps(key)
        return f" ({min(each):.{digits}f} to {max(each):.{digits}f})" if len(each) > 1 else ""

    def _of_steps(self, key: str) -> list[float]:
        return [1000 * step[key] / step["generated_tokens"] for step in self.steps]


def measure(
    side: str,
    model: str,
    workload: Workload,
    rows: list[dict],
    settings: dict,
    python: str = sys.executable,
) -> Result:
    """`rows` holds the prompts of a warm-up step, then of the timed steps."""
    with tempfile.TemporaryDirectory() as folder:
        task = Path(folder, "task.json")
        task.write_text(json.dumps([side, model, asdict(workload), rows, settings]))
        launched = time.time()
        subprocess.run([python, __file__, task], check=True, stdout=sys.stderr)
        peak_bytes, (warm_up, *steps) = json.loads(task.with_name("result.json").read_text())
    return Result(warm_up["began"] - launched, peak_bytes / 1e9, warm_up, steps)


def run_task(task: Path) -> None:
    side, model, workload, rows, settings = json.loads(task.read_text())
    module = importlib.import_module(f"side_{side}")
    steps = module.measure(model, Workload(**workload), rows, **settings)
    import torch  # only now, since a side may set variables that it reads

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    task.with_name("result.json").write_text(json.dumps([peak, steps]))


if __name__ == "__main__":
    run_task(Path(sys.argv[1]))
