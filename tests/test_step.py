import itertools

import pytest
import torch
from torch.testing import assert_close

from dafrcnn_ext import DATrainer, UserError
from dafrcnn_ext.engine import step
from dafrcnn_ext.runs.layout import list_checkpoints
from dafrcnn_ext.workflows.train import train

from .conftest import (
    MICRO,
    UNSAMPLED,
    are_weights_equal,
    build_trainer_class,
    compute_first_gradients,
    inject_nan,
    read_saved_weights,
    take_batches,
)


def train_with_nan(cfg, location, is_affected):
    trainer_class = build_trainer_class(before_train=lambda trainer: inject_nan(trainer, location, is_affected))
    return train(cfg, trainer_class=trainer_class)


@pytest.mark.parametrize(
    ("location", "optimizer", "index"), [("loss", "AdamW", 2), ("gradient", "SGD", 0), ("rpn", "Muon", 1)]
)
def test_a_non_finite_step_changes_no_weight(location, optimizer, index, run_config, tmp_path):
    states = []
    trainer_class = build_trainer_class(
        before_train=lambda trainer: inject_nan(trainer, location, lambda step: step == index),
        before_step=lambda trainer: states.append({k: v.clone() for k, v in trainer.detector.state_dict().items()}),
    )
    cfg = run_config("auto", settings=MICRO | {"SOLVER.OPTIMIZER": optimizer})
    assert train(cfg, trainer_class=trainer_class)["skipped_steps"] == 1
    assert [are_weights_equal(*states[step : step + 2]) for step in range(3)] == [step == index for step in range(3)]
    assert all(value.isfinite().all() for value in read_saved_weights(tmp_path / "run").values())


def test_persistent_divergence_names_the_loss_the_images_and_the_checkpoint(run_config):
    cfg = run_config("source-only", settings=MICRO | {"SOLVER.MAX_ITER": 40, "SOLVER.CHECKPOINT_PERIOD": 3})
    with pytest.raises(UserError, match=r"20 consecutive .* in loss_cls on .*\.png.* is .*model_0000002\.pth"):
        train_with_nan(cfg, "loss", lambda step: step > 3)


@pytest.mark.parametrize(
    ("length", "is_affected"), [(3, lambda step: True), (12, lambda step: step > 6), (6, lambda step: step % 3 < 2)]
)
def test_a_short_run_that_diverged_fails_and_has_no_final_model(length, is_affected, run_config, tmp_path):
    with pytest.raises(UserError, match="diverged"):
        train_with_nan(run_config("source-only", settings=MICRO | {"SOLVER.MAX_ITER": length}), "loss", is_affected)
    assert not (tmp_path / "run/model_final.pth").exists()


def test_a_loss_scale_overflow_drops_no_checkpoint(run_config, tmp_path, monkeypatch):
    monkeypatch.setattr(step, "compute_dtype", lambda precision, device: torch.float16)  # the scaler, in float32
    train_with_nan(run_config(settings=MICRO | {"SOLVER.CHECKPOINT_PERIOD": 2}), "gradient", lambda step: step == 1)
    checkpoint = torch.load(list_checkpoints(tmp_path / "run")[1], weights_only=True)
    assert (checkpoint["iteration"], checkpoint["trainer"]["_trainer"]["grad_scaler"]["scale"]) == (1, 2**15)


def test_the_step_reads_no_value_from_the_device_between_logging_periods(run_config, storage, monkeypatch):
    class ModelFreeTrainer(DATrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return itertools.repeat([])

    trainer = ModelFreeTrainer(run_config("source-only", settings=MICRO | {"SOLVER.MAX_ITER": 99}))
    trainer.detector.forward = lambda batch: {"loss": trainer.step.parameters[0].sum()}
    reads = set()
    for name in ("item", "tolist", "cpu", "__bool__", "__float__"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, method=method: reads.add(trainer.iter) or method(self))
    for trainer.iter in range(25):
        trainer.run_step()
    assert reads == {19}
    assert [step for _, step in storage.history("total_loss").values()] == list(range(20))


@pytest.mark.parametrize("method", ["auto", "da-faster-icr-ccr"])
@pytest.mark.parametrize("min_proposal_size", [0, 999])
def test_a_batch_without_boxes_or_proposals_trains(min_proposal_size, method, run_config, storage):
    class EmptyBatchTrainer(DATrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            (batch,) = take_batches(cfg, 1)
            for item in batch[:2]:
                item["instances"] = item["instances"][:0]
            return [batch]

    settings = {"MODEL.PROPOSAL_GENERATOR.MIN_SIZE": min_proposal_size, "TEACHER.SELF_TRAIN": False}
    trainer = EmptyBatchTrainer(run_config(method, settings=MICRO | settings))
    trainer.run_step()
    assert all(parameter.grad.isfinite().all() for parameter in trainer.step.parameters)


@pytest.mark.parametrize("method", ["auto", "sw-icr-ccr"])
def test_accumulation_gives_the_whole_batchs_gradients(method, run_config):
    expected = compute_first_gradients(run_config(method, settings=UNSAMPLED))
    accumulated = compute_first_gradients(run_config(method, settings=UNSAMPLED | {"SOLVER.ACCUMULATE": 2}))
    assert_close(accumulated, expected, rtol=1e-3, atol=1e-6)
    with pytest.raises(UserError, match="multiple"):
        train(run_config(settings=MICRO | {"SOLVER.ACCUMULATE": 3}))


def test_running_out_of_memory_names_the_setting(run_config):
    def raise_out_of_memory(trainer):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with pytest.raises(UserError, match=r"SOLVER\.ACCUMULATE"):
        train(run_config(settings=MICRO), trainer_class=build_trainer_class(before_step=raise_out_of_memory))
