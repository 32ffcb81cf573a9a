"""How long `auto` trains to reach the accuracy of a whole `sw-icr-ccr` run.

python -m benchmarks.convergence [--pair SOURCE TARGET TEST] [--fractions F ...] [KEY VALUE ...]

Each `auto` run is complete, with a fraction of the baseline's steps. The fractions are tried in order, until one run
reaches the baseline's AP50. By default the pair is generated.
"""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dafrcnn_ext import adapt
from dafrcnn_ext.allocator import disable_malloc_trimming
from dafrcnn_ext.data.synthetic import write_fog_pair

from .speed import run_in_subprocess

BASELINE_METHOD = "sw-icr-ccr"


def train_method(method: str, pair: Sequence[str], overrides: Sequence[Any]) -> dict[str, Any]:
    """The `results.json` of one run on the source, target and test set in `pair`."""
    disable_malloc_trimming()  # as the command does
    source, target, test = pair
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        return adapt(
            source, target, test=test, out=out, method=method, overrides=overrides, report=False, progress=False
        )


def describe_results(method: str, results: dict[str, Any]) -> str:
    return f"{method:10} {results['steps']:5} steps, {results['train_seconds']:.0f} s: AP50 {results['AP50']:.1f}."


def compare_methods(pair: Sequence[str], fractions: Sequence[float], overrides: Sequence[str]) -> None:
    baseline = run_in_subprocess(train_method, BASELINE_METHOD, pair, overrides)
    print(describe_results(BASELINE_METHOD, baseline), flush=True)
    for fraction in fractions:
        step_count = max(1, round(fraction * baseline["steps"]))
        results = run_in_subprocess(train_method, "auto", pair, [*overrides, "SOLVER.MAX_ITER", step_count])
        print(describe_results("auto", results), flush=True)
        if results["AP50"] >= baseline["AP50"]:
            print(
                f"auto reaches that accuracy in {baseline['train_seconds'] / results['train_seconds']:.1f}x less time."
            )
            return
    print("No run of auto reached that accuracy.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pair", nargs=3, metavar=("SOURCE", "TARGET", "TEST"))
    parser.add_argument("--fractions", type=float, nargs="+", default=[0.125, 0.25, 0.5, 1.0])
    parser.add_argument("overrides", nargs="*", help="config keys and values for every run")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if not args.pair:
            write_fog_pair(Path(scratch), train=200, test=100, side=256)
            args.pair = [str(Path(scratch, name)) for name in ("clear/train.json", "fog/train", "fog/test.json")]
        compare_methods(args.pair, args.fractions, args.overrides)


if __name__ == "__main__":
    main()
