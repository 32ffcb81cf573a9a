import math
import multiprocessing
from contextlib import closing
from itertools import islice
from pathlib import Path
from unittest import mock

import pytest
import torch
from click.testing import CliRunner
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import CallbackHook
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from hypothesis import HealthCheck, settings

from dafrcnn_cli.main import main
from dafrcnn_ext import DATrainer
from dafrcnn_ext.config import load_config, method_file, preset_file
from dafrcnn_ext.config.loading import CONFIGS
from dafrcnn_ext.data import build_da_train_loader
from dafrcnn_ext.data.synthetic import write_fog_pair
from dafrcnn_ext.modeling.alignment import discriminators
from dafrcnn_ext.workflows.train import train

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
METHODS = sorted(file.stem for file in (CONFIGS / "methods").glob("*.yaml"))
PRESETS = sorted(file.stem for file in (CONFIGS / "presets").glob("*.yaml"))

# Small images, few regions and no download. The networks keep their presets' sizes.
TINY = {
    "MODEL.WEIGHTS": "",
    "MODEL.DEVICE": "cpu",
    "MODEL.PRECISION": "float32",
    "MODEL.ROI_HEADS.NUM_CLASSES": 3,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 12,
    "INPUT.MIN_SIZE_TRAIN": [64],
    "INPUT.MIN_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.MAX_ITER": 4,
    "SEED": 0,
}
NARROW = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 4,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 8,
    "MODEL.FPN.OUT_CHANNELS": 8,
    "MODEL.FPN.NORM": "",
    "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
}
# The cpu preset on a ResNet with a few thousand weights, for tests of what goes on around the model.
MICRO = NARROW | {
    "MODEL.BACKBONE.NAME": "build_short_resnet_fpn_backbone",
    "MODEL.BACKBONE.TIMM_NAME": "",
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3"],
    "MODEL.FPN.IN_FEATURES": ["res2", "res3"],
    "MODEL.RPN.IN_FEATURES": ["p2", "p3"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["p2", "p3"],
    "DA.LAST_FEATURE": "res3",
    **{f"DA.{name}.DIMS": [8] for name in ("IMAGE", "INSTANCE", "LOCAL", "GLOBAL")},
}
# Every anchor and every proposal is taken, and nothing is padded, so that a step has no randomness but its data's.
UNSAMPLED = MICRO | {
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE": 10**4,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 8,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 8,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 64,
    "MODEL.ROI_HEADS.PROPOSAL_APPEND_GT": False,
    "INPUT.SCALE_JITTER": 1,
    "TEACHER.BURN_IN": 0,
}


def flatten_overrides(settings):
    return [part for item in settings.items() for part in item]


MICRO_ARGUMENTS = flatten_overrides({key: value for key, value in (TINY | MICRO).items() if key != "SEED"})


def run_cli(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def take_batches(cfg, count=6, start=0, **arguments):
    with closing(build_da_train_loader(cfg, **arguments)) as loader:
        loader.seek(start)
        return list(islice(loader, count))


def build_trainer_class(**callbacks):
    """A `DATrainer` subclass whose first hook calls each of `callbacks`, such as before_step, with the trainer."""

    class CallbackTrainer(DATrainer):
        def build_hooks(self):
            return [CallbackHook(**callbacks), *super().build_hooks()]

    return CallbackTrainer


def inject_nan(trainer, location, is_affected):
    """Make "loss", "gradient" or "rpn" of the student NaN, at the steps that `is_affected` accepts."""

    def scale(tensor):
        return tensor * (math.nan if is_affected(trainer.iter) else 1)

    classifier = trainer.detector.roi_heads.box_predictor.cls_score
    if location == "gradient":
        classifier.weight.register_hook(scale)
    else:
        layer = classifier if location == "loss" else trainer.detector.proposal_generator.rpn_head.anchor_deltas
        layer.register_forward_hook(lambda module, inputs, output: scale(output))


def compute_first_gradients(cfg):
    with mock.patch.object(discriminators, "DROPOUT", 0), EventStorage(10**6):
        trainer = DATrainer(cfg)
        trainer.run_step()
    return {name: value.grad for name, value in trainer.detector.named_parameters() if value.requires_grad}


def run_in_processes(*calls):
    """Make each (function, *arguments) call in a process of its own, all at once. Returns their exit codes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["dafrcnn_ext", "torch._dynamo", "torch.utils.tensorboard", "pytest", "hypothesis"])
    processes = [context.Process(target=_call_on_one_thread, args=call) for call in calls]
    for process in processes:
        process.start()
    for process in processes:
        process.join(300)
        process.kill()
    return [process.exitcode for process in processes]


def _call_on_one_thread(function, *arguments):
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)
    function(*arguments)


def build_tiny_config(method="source-only", preset="r18-fpn", settings=None):
    return load_config(preset_file(preset), method_file(method), overrides=flatten_overrides(TINY | (settings or {})))


def scale_residual_branches(model):
    """Random weights under frozen norms grow with every block; shrink each block's branch, as training would."""
    for name, buffer in model.named_buffers():
        if name.endswith("conv3.norm.weight"):
            buffer.fill_(0.1)
    return model


def make_image_input(height=64, width=64, boxes=None, classes=(0, 2), seed=0):
    """A model input: the source's if it has `boxes`, else the target's."""
    pixels = torch.randint(256, (3, height, width), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    if boxes is None:
        return {"image": pixels, "is_target": True}
    labels = torch.tensor(classes[: len(boxes)], dtype=torch.int64)
    ground_truth = Instances((height, width), gt_boxes=Boxes(torch.tensor(boxes).reshape(-1, 4)), gt_classes=labels)
    return {"image": pixels, "instances": ground_truth}


def read_saved_weights(run):
    return torch.load(Path(run) / "model_final.pth", weights_only=True)["model"]


def are_weights_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def batch():
    return [make_image_input(boxes=[[4.0, 6, 40, 44], [30, 20, 60, 50]]), make_image_input(48, 96, seed=1)]


@pytest.fixture
def storage():
    """An event storage at a step past any ramp."""
    with EventStorage(10**6) as storage:
        yield storage


@pytest.fixture
def register_coco():
    """A function that registers a COCO file with Detectron2 for the duration of the test, and returns the name."""
    names = []

    def register_file(name, file):
        register_coco_instances(name, {}, str(file), str(file.with_suffix("")))
        names.append(name)
        return name

    yield register_file
    for name in names:
        DatasetCatalog.remove(name)
        MetadataCatalog.remove(name)


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pair")
    write_fog_pair(directory, train=8, test=4, side=64)
    return directory


@pytest.fixture
def run_config(pair, tmp_path):
    def build_config(method="sw-icr-ccr", preset="r18-fpn", settings=None, out="run"):
        data = {
            "DATASETS.TRAIN": [str(pair / "clear/train.json")],
            "DATASETS.TARGET": [str(pair / "fog/train")],
            "OUTPUT_DIR": tmp_path / out,
        }
        return build_tiny_config(method, preset, data | (settings or {}))

    return build_config


def _train_run(pair, run, method, settings):
    data = {
        "DATASETS.TRAIN": [str(pair / "clear/train.json")],
        "DATASETS.TARGET": [str(pair / "fog/train")],
        "DATASETS.TEST": [str(pair / "clear/test.json")],
    }
    train(build_tiny_config(method, settings=data | {"SOLVER.MAX_ITER": 40, "OUTPUT_DIR": run} | settings))
    return run


@pytest.fixture(scope="session")
def finished_run(pair, tmp_path_factory):
    return _train_run(pair, tmp_path_factory.mktemp("finished"), "sw-icr-ccr", {"DA.GLOBAL.CONTEXT": True})


@pytest.fixture(scope="session")
def plain_run(pair, tmp_path_factory):
    return _train_run(pair, tmp_path_factory.mktemp("plain"), "source-only", {})
