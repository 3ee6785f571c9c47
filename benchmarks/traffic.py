"""Bytes that ranks on one Linux machine send in a step. Start it with torchrun."""

import os
import shutil
import sys
from tempfile import mkdtemp

import psutil
from workloads import coin_flip

import outrider
from outrider import distributed


class Meter(outrider.Callback):
    sent = 0

    def on_step(self, metrics, groups):
        before, self.sent = self.sent, psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        if before:
            each = (self.sent - before) / int(os.environ["WORLD_SIZE"]) / 1e6
            print(f"{metrics['micro_batches']} micro-batches: {each:,.0f} MB from each rank")


if __name__ == "__main__":
    with distributed.joined("cpu", 600):
        out = distributed.once(mkdtemp)()
        outrider.train(
            model=sys.argv[1],
            data=[{"question": f"What is {n} + {n}?", "mixed": True} for n in range(6)],
            reward=coin_flip,
            out=out,
            callbacks=[Meter()],
            steps=2,
            prompts_per_step=6,
            group_size=4,
            max_new_tokens=16,
            token_budget=int(sys.argv[2]),
            precision="bf16",
            quiet=True,
        )
        distributed.once(shutil.rmtree)(out)
