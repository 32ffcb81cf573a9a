"""Time a training step of each method, data loading included, on generated scenes.

python -m benchmarks.step [--preset P] [--methods M ...] [KEY VALUE ...]
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from detectron2.utils.events import EventStorage

from dafrcnn_ext import DATrainer
from dafrcnn_ext.allocator import disable_malloc_trimming
from dafrcnn_ext.data.synthetic import write_fog_pair
from dafrcnn_ext.runs.logs import log_quietly
from dafrcnn_ext.workflows.train import build_adaptation_config

WARMUP_STEPS = 3


def time_step(trainer: DATrainer) -> float:
    start = time.perf_counter()
    trainer.run_step()
    trainer.iter += 1
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset")
    parser.add_argument(
        "--methods", nargs="+", default=["source-only", "fsdr", "fsdr-sl", "da-faster", "sw-icr-ccr", "auto"]
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("overrides", nargs="*")
    args = parser.parse_args()

    disable_malloc_trimming()
    with tempfile.TemporaryDirectory() as scratch, log_quietly(), EventStorage():
        directory = Path(scratch)
        trainers = {}
        write_fog_pair(directory, train=16, test=0, side=360)
        data = [str(directory / "clear/train.json")], [str(directory / "fog/train")]
        for method in args.methods:
            cfg = build_adaptation_config(*data, [], directory / method, method, args.preset, overrides=args.overrides)
            trainers[method] = DATrainer(cfg)
            trainers[method].resume_or_load(resume=False)
        # The methods take turns, so that a change in the machine's load affects all alike.
        rounds = [
            {name: time_step(trainer) for name, trainer in trainers.items()} for _ in range(WARMUP_STEPS + args.steps)
        ]
    seconds = {name: statistics.mean(times[name] for times in rounds[WARMUP_STEPS:]) for name in trainers}
    for name, mean in seconds.items():
        print(f"{name:20} {mean:.3f} s a step, {mean / seconds[args.methods[0]]:.2f}x {args.methods[0]}")


if __name__ == "__main__":
    main()
