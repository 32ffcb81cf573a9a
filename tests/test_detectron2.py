"""What a user of Detectron2 does with any of its projects."""

import logging
import multiprocessing
import random
import signal

import numpy as np
import pytest
import timm
import torch
from detectron2.data import DatasetCatalog, DatasetMapper, build_detection_train_loader
from detectron2.data.datasets import load_coco_json
from detectron2.engine import BestCheckpointer, DefaultTrainer, HookBase
from detectron2.evaluation import COCOEvaluator
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import nn

from dafrcnn_ext import DATrainer, UserError, adapt, build_da_train_loader, build_optimizer
from dafrcnn_ext.runs.directory import read_saved_config
from dafrcnn_ext.workflows.train import train

from .conftest import MICRO, TINY, are_weights_equal, read_saved_weights, run_in_processes


class StockTrainer(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        return build_da_train_loader(cfg)

    @classmethod
    def build_optimizer(cls, cfg, model):
        return build_optimizer(cfg, model)


@BACKBONE_REGISTRY.register()
class UserBackbone(Backbone):
    """No FPN, and no child module named like an output."""

    def __init__(self, cfg, input_shape):
        super().__init__()
        self.layers = nn.ModuleList([nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 2, 2)])

    def output_shape(self):
        return {"p2": ShapeSpec(8, stride=4), "p3": ShapeSpec(8, stride=8)}

    def forward(self, images):
        early = self.layers[0](images).relu()
        return {"p2": early, "p3": self.layers[1](early).relu()}


def test_the_stock_trainer_trains_sw_icr_ccr_on_a_registered_backbone(run_config):
    backbone = {"MODEL.BACKBONE.NAME": "UserBackbone", "DA.EARLY_FEATURE": "p2", "DA.LAST_FEATURE": "p3"}
    trainer = StockTrainer(run_config(settings=MICRO | backbone))
    initial_weight = trainer.model.backbone.layers[0].weight.clone()
    trainer.resume_or_load(resume=False)
    trainer.train()
    assert all(trainer.storage.history(f"loss_{name}").latest() > 0 for name in ("local", "global", "instance", "icr"))
    assert not torch.equal(trainer.model.backbone.layers[0].weight, initial_weight)


@pytest.mark.parametrize(
    ("trainer_class", "method", "settings", "message"),
    [
        (StockTrainer, "auto", {}, "TEACHER.ENABLED True. Subclass dafrcnn_ext.DATrainer"),
        (StockTrainer, "sw", {"SOLVER.ACCUMULATE": 2}, "SOLVER.ACCUMULATE 2"),
        (StockTrainer, "sw", {"FIT.ANCHORS": True}, "FIT.ANCHORS True"),
        (StockTrainer, "sw", {"MODEL.PRECISION": "bfloat16"}, "MODEL.PRECISION 'bfloat16'"),
        (DefaultTrainer, "sw", {}, "SOLVER.OPTIMIZER 'AdamW'. Override build_optimizer"),
        (DefaultTrainer, "fsdr", {}, "INPUT.FSDR.ENABLED True. Override build_train_loader"),
    ],
)
def test_the_stock_trainer_refuses_what_it_would_ignore(trainer_class, method, settings, message, run_config):
    with pytest.raises(UserError, match=message):
        trainer_class(run_config(method, settings=MICRO | settings))


def test_a_subclass_has_its_own_evaluator_and_hooks(run_config, pair, register_coco, tmp_path):
    scored_weights = {}
    observations = []

    class GradientHook(HookBase):
        def after_backward(self):
            has_gradients = all(parameter.grad is not None for parameter in self.trainer.step.parameters)
            observations.append((has_gradients, torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32))

    class Trainer(DATrainer):
        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            return COCOEvaluator(dataset_name, output_dir=cfg.OUTPUT_DIR, use_fast_impl=False)

        @classmethod
        def test(cls, cfg, model, evaluators=None):
            scored_weights[len(observations)] = {key: value.clone() for key, value in model.state_dict().items()}
            return super().test(cfg, model, evaluators) | {"user": {"score": -abs(len(observations) - 2)}}

        def build_hooks(self):
            return [*super().build_hooks(), BestCheckpointer(2, self.checkpointer, "user/score"), GradientHook()]

    settings = {"TEST.EVAL_PERIOD": 2, "CUDNN_BENCHMARK": True, "TEACHER.MEMORY": 1, "SOLVER.ACCUMULATE": 2}
    settings["DATASETS.TEST"] = [register_coco("fog_test", pair / "fog/test.json")]
    results = train(run_config("auto", settings=MICRO | settings), trainer_class=Trainer)
    assert "APs" in results["evaluation"]["bbox"]
    assert observations == [(True, True, False)] * 4
    best = torch.load(tmp_path / "run/model_best.pth", weights_only=True)
    assert are_weights_equal(best["model"], scored_weights[2])
    assert not are_weights_equal(best["model"], best["trainer"]["student"])
    assert are_weights_equal(read_saved_weights(tmp_path / "run"), scored_weights[4])


def test_self_training_runs_with_a_stock_mapper_and_refuses_a_stock_loader(run_config):
    class MapperTrainer(DATrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_da_train_loader(cfg, mapper=DatasetMapper(cfg, is_train=True))

    class LoaderTrainer(DATrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader([{}], mapper=None, total_batch_size=1)

    assert train(run_config("auto", settings=MICRO), trainer_class=MapperTrainer)["self_training_rounds"]
    with pytest.raises(UserError, match="SELF_TRAIN needs"):
        train(run_config("auto", settings=MICRO, out="stock"), trainer_class=LoaderTrainer)


def test_a_timm_backbone_trains_with_its_own_pixel_statistics(pair, tmp_path, monkeypatch):
    create_model = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **options: create_model(name, **options))
    settings = {key: value for key, value in TINY.items() if key != "MODEL.WEIGHTS"}
    data = (pair / "clear/train.json", pair / "fog/train")
    adapt(*data, out=tmp_path, method="sw-icr-ccr", backbone="test_convnext", overrides=settings, report=False)
    assert read_saved_config(tmp_path).MODEL.PIXEL_MEAN == [127.5] * 3
    assert any(key.startswith("backbone.bottom_up.extractor.stem") for key in read_saved_weights(tmp_path))


def train_registered_dataset(cfg, file, start_method):
    multiprocessing.set_start_method(start_method, force=True)
    multiprocessing.set_forkserver_preload(["dafrcnn_ext"])
    DatasetCatalog.register("mine", lambda: load_coco_json(file, file.with_suffix(""), "mine"))
    train(cfg)


@pytest.mark.parametrize("start_method", ["forkserver", "spawn"])
def test_workers_that_are_not_forked_load_a_registered_dataset(start_method, run_config, pair, tmp_path):
    settings = MICRO | {"DATASETS.TRAIN": ["mine"]}
    calls = [
        (train_registered_dataset, cfg, pair / "clear/train.json", start_method)
        for cfg in (
            run_config("auto", settings=settings | {"DATALOADER.NUM_WORKERS": 1}),
            run_config("auto", settings=settings, out="expected"),
        )
    ]
    assert run_in_processes(*calls) == [0, 0]
    assert are_weights_equal(read_saved_weights(tmp_path / "run"), read_saved_weights(tmp_path / "expected"))


def capture_global_state():
    loggers = map(logging.getLogger, ("", "detectron2", "fvcore", "dafrcnn_ext"))
    return (
        random.getstate(),
        np.random.get_state()[1].tobytes(),
        torch.get_rng_state().tolist(),
        torch.get_num_threads(),
        (torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        [(logger.level, logger.propagate, list(logger.handlers)) for logger in loggers],
    )


def test_adapt_writes_its_log_and_leaves_the_process_as_it_was(pair, tmp_path, caplog):
    expected = capture_global_state()
    data = (pair / "clear/train.json", pair / "fog/train")
    adapt(*data, test=pair / "fog/test.json", out=tmp_path, overrides=TINY | MICRO | {"SEED": -1})
    assert capture_global_state() == expected
    assert "Starting training" in (tmp_path / "log.txt").read_text()
    assert not [record for record in caplog.records if record.name == "dafrcnn_ext.workflows.train"]
