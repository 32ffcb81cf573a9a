import json
import logging
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY, Backbone
from PIL import Image

from dafrcnn_ext import UserError, __version__, evaluate, export, predict
from dafrcnn_ext.data import load_dataset, read_image
from dafrcnn_ext.evaluation import DETECTION
from dafrcnn_ext.exporting import job, load_onnx_detector
from dafrcnn_ext.inference import Predictor
from dafrcnn_ext.modeling import DomainAdaptiveRCNN
from dafrcnn_ext.workflows.train import train

from .conftest import NARROW, ROOT, run_cli

# pytest gives a logger that does not propagate its own handlers, which would turn on PyTorch's slow structured trace.
logging.getLogger("torch.__trace").propagate = True

ON_CPU = {"MODEL.DEVICE": "cpu"}
CLASSES = ["disc", "square", "triangle"]


class PatchBackbone(Backbone):
    def __init__(self, channels):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, channels, 16, 16)

    def forward(self, x):
        return {"res4": self.conv(x).relu()}

    def output_shape(self):
        return {"res4": ShapeSpec(channels=self.conv.out_channels, stride=16)}


@BACKBONE_REGISTRY.register()
def build_patch_backbone(cfg, input_shape):
    return PatchBackbone(cfg.MODEL.PATCH.CHANNELS)


@META_ARCH_REGISTRY.register()
class ExportedSubclassRCNN(DomainAdaptiveRCNN):
    pass


def get_manual_program(keyword):
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.DOTALL)
    return next(program for program in programs if keyword in program)


def build_rows(boxes, scores, labels):
    return np.array(list(zip(0 * labels, labels, boxes, scores, strict=True)), DETECTION)


def assert_agreement(actual, expected):
    assert min(job.compute_agreement(actual, expected), job.compute_agreement(expected, actual)) > 0.95


def write_deep_image(pair, path):
    deep = 7000 + 3 * cv2.imread(str(pair / "clear/test/0002.png")).astype(np.uint16)
    deep[:, :6] = 0
    deep[30, 30] = 65535
    cv2.imwrite(str(path), deep)
    return path


@pytest.fixture(scope="module")
def onnx_export(plain_run, tmp_path_factory):
    """A run with so many proposals that their number differs from image to image, and its ONNX file."""
    directory = tmp_path_factory.mktemp("onnx")
    run = shutil.copytree(plain_run, directory / "run")
    config = (run / "config.yaml").read_text()
    (run / "config.yaml").write_text(config.replace("POST_NMS_TOPK_TEST: 12", "POST_NMS_TOPK_TEST: 2000"))
    (directory / "model.onnx").write_text("an earlier model")
    arguments = ("export", run, "--format", "onnx", "--out", directory / "model.onnx")
    assert "--force" in run_cli(*arguments, status=2).stderr
    assert run_cli(*arguments, "--force").stdout.startswith("Wrote")
    return run, directory / "model.onnx"


@pytest.fixture
def custom_run(run_config):
    """A C4 run with the user's own backbone, config key and meta-architecture."""
    cfg = run_config("source-only", "r101-c4", NARROW | {"SOLVER.MAX_ITER": 1})
    cfg.defrost()
    cfg.MODEL.PATCH = CfgNode({"CHANNELS": 32})
    cfg.MODEL.BACKBONE.NAME = "build_patch_backbone"
    cfg.MODEL.META_ARCHITECTURE = "ExportedSubclassRCNN"
    cfg.DA.EARLY_FEATURE = "res4"
    train(cfg)
    return cfg.OUTPUT_DIR


def test_the_onnx_file_takes_any_image_size(onnx_export, pair):
    run, path = onnx_export
    detector = load_onnx_detector(path)
    predictor = Predictor(run, "cpu")
    for size in [(64, 64), (37, 51), (640, 411), (900, 70), (3000, 2), (1, 1)]:
        [result] = predictor.detect_images([Image.open(pair / "clear/test/0002.png").resize(size)])
        assert_agreement(detector.detect_image(result.pixels), result.detections)
    dataset = load_dataset(str(pair / "clear/test"))
    assert detector.detect_dataset(dataset)["image"].tolist() == predictor.detect_dataset(dataset)["image"].tolist()


def test_the_onnx_file_is_valid_and_describes_its_run(onnx_export):
    run, path = onnx_export
    onnx.checker.check_model(path, full_check=True)
    detector = load_onnx_detector(path)
    assert [(each.name, each.shape) for each in detector.session.get_inputs()] == [("image", ["height", "width", 3])]
    metadata = detector.metadata
    assert (metadata["classes"], metadata["min_scores"], metadata["version"]) == (CLASSES, [0.05] * 3, __version__)
    assert metadata["run"]["name"] == run.name
    assert b"dafrcnn_ext/" not in path.read_bytes()
    with pytest.raises(UserError, match="not an ONNX model"):
        load_onnx_detector(run / "config.yaml")


def test_eval_scores_the_onnx_file_as_its_run(onnx_export, pair):
    run_score, onnx_score = (evaluate(model, pair / "clear/test.json")["AP50"] for model in onnx_export)
    assert onnx_score == pytest.approx(run_score, abs=0.5)
    assert run_score > 0


def test_the_manuals_onnx_program_maps_a_deep_image_as_predict_does(onnx_export, pair, monkeypatch):
    run, path = onnx_export
    monkeypatch.chdir(path.parent)
    image = write_deep_image(pair, path.with_name("image.png"))
    path.with_name("program.py").write_text(get_manual_program("onnxruntime"))
    variables = runpy.run_path("program.py")
    assert np.array_equal(variables["image"], read_image(image))
    expected = predict(run, image, overrides=ON_CPU).detections
    assert len(expected)
    assert_agreement(build_rows(variables["boxes"], variables["scores"], variables["labels"]), expected)


def test_the_manuals_tiler_and_eval_tile_the_onnx_file_alike(onnx_export, pair, tmp_path, monkeypatch):
    path = shutil.copy(onnx_export[1], tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Image.fromarray(np.tile(read_image(pair / "clear/test/0002.png"), (2, 3, 1))).save("image.png")
    (tmp_path / "program.py").write_text(get_manual_program("onnxruntime") + get_manual_program("tiling_sources"))
    for name in [name for name in sys.modules if name.partition(".")[0] == "tiling"]:  # another test's copy
        monkeypatch.delitem(sys.modules, name)
    variables = runpy.run_path("program.py")
    assert sys.modules["tiling"].__file__ == str(tmp_path / "tiling/__init__.py")
    actual = variables["tiler"].detect_image(variables["image"], 64)
    expected = load_onnx_detector(path).detect_dataset(load_dataset("image.png"), 64)
    assert len(expected) > len(variables["scores"])
    assert actual["box"] == pytest.approx(expected["box"])


def test_int8_shrinks_the_file_and_is_refused_if_the_detections_change(onnx_export, pair, tmp_path, monkeypatch):
    images = [read_image(pair / "clear/test/0002.png")]
    path = Path(shutil.copy(onnx_export[1], tmp_path))
    monkeypatch.setattr(job, "INT8_TOLERANCES", (0.999, 1e-6))
    with pytest.raises(UserError, match="In 8 bits the model keeps only"):
        job._quantize_file(path, images, is_batched=False)
    assert path.stat().st_size < 0.8 * onnx_export[1].stat().st_size
    expected, actual = (load_onnx_detector(each).detect_image(images[0]) for each in (onnx_export[1], path))
    assert job.compute_agreement(expected, actual, 0.5, 0.15) > 0.7


def test_a_custom_model_exports_with_a_batch_axis_and_thresholds(custom_run, pair, tmp_path):
    thresholds = {"square": 1.0}
    assert export(custom_run, tmp_path / "model.onnx", batch=True, thresholds=thresholds) > 0
    images = np.stack([read_image(path) for path in sorted((pair / "clear/test").iterdir())[:3]])
    outputs = load_onnx_detector(tmp_path / "model.onnx").session.run(None, {"image": images})
    results = Predictor(custom_run, "cpu", thresholds=thresholds).detect_images(images)
    for result, boxes, scores, labels in zip(results, *outputs, strict=True):
        assert set(labels) == {-1, 0, 2}
        assert not scores[labels < 0].any()
        assert_agreement(build_rows(boxes, scores, labels)[labels >= 0], result.detections)

    assert export(custom_run, tmp_path / "stock", "detectron2", thresholds=thresholds) > 0
    config = (tmp_path / "stock/config.yaml").read_text()
    assert "CHANNELS: 32" in config
    assert "Subclass" not in config


def test_the_manuals_detectron2_program_runs_a_timm_backbone_without_this_package(run_config, pair, tmp_path):
    timm = {"MODEL.BACKBONE.NAME": "build_timm_fpn_backbone", "MODEL.BACKBONE.TIMM_NAME": "convnext_atto"}
    train(run_config("source-only", settings=timm | {"SOLVER.MAX_ITER": 1}))
    arguments = ("export", tmp_path / "run", "--format", "detectron2", "--out", tmp_path / "exported")
    assert "agrees" in run_cli(*arguments).stdout
    assert "exists" in run_cli(*arguments, status=2).stderr
    assert (tmp_path / "exported/classes.txt").read_text().split() == CLASSES

    image = write_deep_image(pair, tmp_path / "image.png")
    program = get_manual_program("DefaultPredictor") + get_manual_program("map_to_uint8")
    program += "import sys\nassert 'dafrcnn_ext' not in sys.modules\nprint(instances.scores.tolist())"
    shutil.copy(pair / "clear/test/0001.png", tmp_path / "image.jpg")
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    expected = predict(tmp_path / "run", image, overrides=ON_CPU).detections["score"]
    assert len(expected)
    assert json.loads(output.splitlines()[-1]) == pytest.approx(expected, abs=1e-3)


def test_vgg_has_no_detectron2_export(run_config, tmp_path):
    train(run_config("source-only", "vgg16", NARROW | {"SOLVER.MAX_ITER": 1, "SOLVER.IMS_PER_BATCH": 1}))
    with pytest.raises(UserError, match="no backbone"):
        export(tmp_path / "run", tmp_path / "stock", "detectron2")
    assert not (tmp_path / "stock").exists()


@pytest.mark.parametrize("backbone", ["build_resnet_fpn_backbone", "build_short_resnet_fpn_backbone"])
def test_resnets_export_as_stock_backbones(backbone, run_config, tmp_path):
    settings = NARROW | {"SOLVER.MAX_ITER": 1, "MODEL.BACKBONE.NAME": backbone}
    if "short" in backbone:
        settings |= {"MODEL.RPN.IN_FEATURES": ["p2", "p3", "p4", "p5"], "MODEL.ANCHOR_GENERATOR.SIZES": [[32]]}
    train(run_config("source-only", "r50-fpn", settings))
    assert export(tmp_path / "run", tmp_path / "stock", "detectron2") > 0
    assert not (tmp_path / "stock/backbone.py").exists()


def test_context_vectors_are_refused(finished_run, tmp_path):
    assert "context" in run_cli("export", finished_run, "--format", "onnx", "--out", tmp_path / "a", status=2).stderr


def test_an_export_that_disagrees_is_not_written(plain_run, tmp_path, monkeypatch):
    load_detector = job.load_detector

    def load_shifted_detector(cfg):
        model = load_detector(cfg)
        model.roi_heads.box_predictor.cls_score.bias.data += torch.tensor([2, 0, -2, 0])
        return model

    monkeypatch.setattr(job, "load_detector", load_shifted_detector)
    with pytest.raises(UserError, match="detections differ"):
        export(plain_run, tmp_path / "stock", "detectron2")
    assert not list(tmp_path.iterdir())
