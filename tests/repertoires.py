"""A repertoire for a random model, which has no strategy that could pass by right."""

import outrider
from outrider.algorithms.psra.repertoire import Certificate, Strategy

PROBLEMS = [{"question": f"{i} + {i} =", "answer": 2 * i} for i in range(24)]
DISCOVERY = {"samples": 4, "components": 4, "trials": 2, "wording_prompt": "say {solution}"}


def discover(model, out, **settings):
    usual = {"data": PROBLEMS, "max_new_tokens": 8, "instruction": "", "precision": "fp32"}
    usual |= {"discovery": DISCOVERY, "device": "cpu", "quiet": True}
    return outrider.find_strategies(model=model, out=out, **usual | settings)


def forged(model, out):
    repertoire = discover(model, out)
    shares = {"unguided": 0.2, "placebo": 0.2, "instruction": 0.9, "exemplars": 0.9}
    facts = {"passed": True, "p_value": 0, "occupancy": shares, "accuracy": 0.5}
    repertoire.candidates = [
        Strategy(
            name=f"s{n + 1}",
            instruction=text,
            components=[n],
            exemplars=[],
            certificate=Certificate(
                instruction=text, footprint=[n], footprint_occupancy=0.9, **facts
            ),
        )
        for n, text in enumerate(["use a", "use b"])
    ]
    repertoire.save(out)
    return out
