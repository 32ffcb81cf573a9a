import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from detectron2.utils import comm
from torch.testing import assert_close

from dafrcnn_ext import DATrainer, evaluate
from dafrcnn_ext.engine import join_process_group
from dafrcnn_ext.workflows.train import train

from .conftest import (
    METHODS,
    MICRO,
    MICRO_ARGUMENTS,
    ROOT,
    UNSAMPLED,
    are_weights_equal,
    compute_first_gradients,
    inject_nan,
    run_in_processes,
)


def run_as_rank(rank, directory, job, *arguments):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    with join_process_group("cpu", (directory / "rendezvous").as_uri()):
        torch.save(job(*arguments), directory / f"rank{rank}.pth")


def run_on_two_ranks(directory, job, *arguments):
    assert run_in_processes(*((run_as_rank, rank, directory, job, *arguments) for rank in range(2))) == [0, 0]
    return [torch.load(directory / f"rank{rank}.pth") for rank in range(2)]


def train_each(configs):
    results = []
    for unsampled, accumulated in configs:
        trainer = DATrainer(accumulated)
        trainer.train()
        results.append((compute_first_gradients(unsampled), trainer.detector.state_dict()))
    return results


def test_two_processes_train_every_method_as_one_would(run_config, tmp_path):
    accumulated = MICRO | {"SOLVER.IMS_PER_BATCH": 4, "SOLVER.ACCUMULATE": 2}
    configs = [
        [run_config(method, settings=each, out=method) for each in (UNSAMPLED, accumulated)] for method in METHODS
    ]
    for (unsampled, _), first, second in zip(configs, *run_on_two_ranks(tmp_path, train_each, configs), strict=True):
        assert are_weights_equal(first[1], second[1])
        assert_close(first[0], compute_first_gradients(unsampled), rtol=1e-3, atol=1e-6)


def train_with_one_bad_rank(configs):
    results = []
    for location, cfg in configs.items():
        trainer = DATrainer(cfg)
        inject_nan(trainer, location, lambda step: step == 1 and comm.get_rank() == 1)
        trainer.train()
        results.append((trainer.step.monitor.skip_count, trainer.detector.state_dict()))
    return results


def test_all_ranks_skip_a_step_together(run_config, tmp_path):
    configs = {location: run_config("auto", settings=MICRO, out=location) for location in ("loss", "gradient", "rpn")}
    for first, second in zip(*run_on_two_ranks(tmp_path, train_with_one_bad_rank, configs), strict=True):
        assert (first[0], second[0], are_weights_equal(first[1], second[1])) == (1, 1, True)


def test_evaluation_is_shared_and_gives_one_processs_scores(run_config, finished_run, pair, tmp_path):
    settings = {"MODEL.WEIGHTS": finished_run / "model_final.pth", "DATASETS.TEST": [str(pair / "clear/test.json")]}
    first, second = run_on_two_ranks(tmp_path, train, run_config(settings=settings | {"DA.GLOBAL.CONTEXT": True}))
    alone = evaluate(tmp_path / "run", str(pair / "clear/test.json"), overrides=["MODEL.DEVICE", "cpu"])
    assert (first["AP50"], second) == (pytest.approx(alone["AP50"]), {})
    assert first["AP50"] > 0


def test_torchrun_runs_adapt_twice_in_one_process(pair, tmp_path):
    arguments = ["adapt", "--source", pair / "clear/train.json", "--target", pair / "fog/train", "--no-report"]
    arguments = list(map(str, [*arguments, "--preset", "cpu", *MICRO_ARGUMENTS, "--out"]))
    (tmp_path / "twice.py").write_text(
        f"from dafrcnn_cli.main import main\nfor out in 'ab':\n    main([*{arguments}, out], standalone_mode=False)"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "twice.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("Trained in"), result.stderr.count("source images")) == (2, 2)
    assert json.loads((tmp_path / "b/results.json").read_text())["steps"] == 4


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_killing_one_rank_ends_the_job_with_an_error(run_config, tmp_path):
    cfg = run_config(settings=MICRO | {"SOLVER.MAX_ITER": 10**6, "SOLVER.CHECKPOINT_PERIOD": 2})
    (tmp_path / "mine.yaml").write_text(cfg.dump())
    command = [sys.executable, ROOT / "tools/train_net.py", "--config-file", tmp_path / "mine.yaml", "--num-gpus", "2"]
    with subprocess.Popen([*command, "--dist-url", "auto"], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as job:
        while not (tmp_path / "run/last_checkpoint").exists():
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.1)
        children = [
            file.parent
            for file in Path("/proc").glob("[0-9]*/status")
            if f"PPid:\t{job.pid}\n" in read_process_file(file)
        ]
        os.kill(
            max(int(each.name) for each in children if "train_net" in read_process_file(each / "cmdline")),
            signal.SIGKILL,
        )
        errors = job.communicate(timeout=120)[1]
    assert (job.returncode != 0, b"Error" in errors) == (True, True)


def read_process_file(file):
    try:
        return file.read_text()
    except OSError:  # the process has ended
        return ""
