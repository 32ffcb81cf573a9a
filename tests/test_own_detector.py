import json
import shutil

import pytest
import torch
import yaml
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.modeling import BACKBONE_REGISTRY, build_model
from torch.testing import assert_close

from dafrcnn_ext import UserError, adapt, export
from dafrcnn_ext.checkpoint import load_detector
from dafrcnn_ext.checkpoint.detector_import import read_detector_settings
from dafrcnn_ext.config import compose_config, flatten_config
from dafrcnn_ext.data import read_image
from dafrcnn_ext.modeling.timm_backbone import build_timm_fpn
from dafrcnn_ext.runs import open_run

from .conftest import MICRO, NARROW, TINY, flatten_overrides, read_saved_weights, run_cli
from .test_weights import MSRA_CONVENTIONS, RESNET50, SCORES, write_caffe2_backbone

LEVELS = ["p2", "p3", "p4", "p5"]
HEAD = {
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.ROI_BOX_HEAD.NUM_FC": 2,
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 7,
}
KINDS = {
    "C4": {},
    "DC5": HEAD
    | {"MODEL.RESNETS.RES5_DILATION": 2}
    | dict.fromkeys(["MODEL.RESNETS.OUT_FEATURES", "MODEL.RPN.IN_FEATURES", "MODEL.ROI_HEADS.IN_FEATURES"], ["res5"]),  # noqa: RUF024
    "FPN": HEAD
    | {"MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone", "MODEL.ANCHOR_GENERATOR.SIZES": [[16], [32], [64], [128]]}
    | dict.fromkeys(["MODEL.RESNETS.OUT_FEATURES", "MODEL.FPN.IN_FEATURES"], ["res2", "res3", "res4", "res5"])  # noqa: RUF024
    | {"MODEL.RPN.IN_FEATURES": LEVELS, "MODEL.ROI_HEADS.IN_FEATURES": LEVELS},
}
SMALL = {
    "MODEL.DEVICE": "cpu",
    "MODEL.PIXEL_STD": [57.0] * 3,
    "MODEL.ROI_HEADS.NUM_CLASSES": 4,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 12,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "INPUT.MIN_SIZE_TRAIN": (64,),
    "INPUT.MIN_SIZE_TEST": 64,
}
QUICK = {"SOLVER.MAX_ITER": 2, "MODEL.DEVICE": "cpu", "MODEL.PRECISION": "float32", "DATALOADER.NUM_WORKERS": 0}


def write_stock_detector(directory, kind, settings=None):
    cfg = get_cfg()
    cfg.merge_from_list(flatten_overrides(NARROW | SMALL | KINDS[kind] | (settings or {})))
    weights = build_model(cfg).state_dict()
    torch.save({"model": weights}, directory / "stock.pth")
    (directory / "config.yaml").write_text(cfg.dump())
    return weights


def adapt_from_weights(directory, source, target=(), **options):
    options = {"weights": directory / "stock.pth", "preset": "cpu", "overrides": QUICK, "report": False} | options
    adapt(source, target, out=directory / "run", **options)
    return read_saved_weights(directory / "run")


@pytest.mark.parametrize("kind", KINDS)
def test_classes_keep_their_rows_by_name(kind, pair, tmp_path):
    original = write_stock_detector(tmp_path, kind)
    options = {
        "weights_classes": "cat,Triangle,dog,disc",
        "method": "sw-icr-ccr",
        "overrides": QUICK | {"SOLVER.BASE_LR": 1e-30},
    }
    adapted = adapt_from_weights(tmp_path, pair / "clear/train.json", pair / "fog/train", **options)
    scores, boxes = (f"roi_heads.box_predictor.{name}.weight" for name in ("cls_score", "bbox_pred"))
    assert torch.equal(adapted[scores][[0, 2, 3]], original[scores][[3, 1, 4]])
    assert torch.equal(adapted[boxes][8:], original[boxes][4:8])
    assert not (original[scores] == adapted[scores][1]).all(dim=1).any()
    assert all(torch.allclose(adapted[key], value) for key, value in original.items() if "box_predictor" not in key)


@pytest.mark.parametrize("kind", ["C4", "FPN"])
def test_a_mask_head_keeps_training_and_is_exported(kind, pair, tmp_path):
    shutil.copytree(pair / "clear/train", tmp_path / "train")
    coco = json.loads((pair / "clear/train.json").read_text())
    for item in coco["annotations"]:
        x, y, width, height = item["bbox"]
        item["segmentation"] = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    coco["annotations"][0]["segmentation"] = {"size": [64, 64], "counts": [0, 64 * 64]}
    (tmp_path / "train.json").write_text(json.dumps(coco))
    original = write_stock_detector(tmp_path, kind, {"MODEL.MASK_ON": True})
    adapted = adapt_from_weights(tmp_path, tmp_path / "train.json", pair / "fog/train")
    assert not torch.equal(*(weights["roi_heads.mask_head.deconv.weight"] for weights in (adapted, original)))
    assert json.loads((tmp_path / "run/metrics.json").read_text().splitlines()[0])["loss_mask"] > 0
    export(tmp_path / "run", tmp_path / "stock", "detectron2")
    cfg = get_cfg()
    cfg.merge_from_file(tmp_path / "stock/config.yaml")
    assert DefaultPredictor(cfg)(read_image(pair / "fog/test/0001.png"))["instances"].pred_masks.shape[1:] == (64, 64)


def test_a_source_without_masks_drops_the_mask_head_and_says_so(pair, tmp_path, caplog):
    write_stock_detector(tmp_path, "FPN", {"MODEL.MASK_ON": True})
    assert not any("mask_head" in key for key in adapt_from_weights(tmp_path, pair / "clear/train.json"))
    assert "without its mask head" in caplog.text


def write_coco_subset(pair, directory, names):
    """The source with only the classes in `names`, which maps their names to new ones, in that order."""
    shutil.copytree(pair / "clear/train", directory / "train")
    coco = json.loads((pair / "clear/train.json").read_text())
    old_ids = {category["name"]: category["id"] for category in coco["categories"]}
    new_ids = {old_ids[name]: index for index, name in enumerate(names, 1)}
    coco["categories"] = [{"id": index, "name": name} for index, name in enumerate(names.values(), 1)]
    coco["annotations"] = [
        item | {"category_id": new_ids[item["category_id"]]}
        for item in coco["annotations"]
        if item["category_id"] in new_ids
    ]
    (directory / "train.json").write_text(json.dumps(coco))
    return directory / "train.json"


@pytest.fixture(scope="module")
def parent_run(pair, tmp_path_factory):
    """A run with a timm backbone, context vectors, a class map and a raised detection limit."""
    settings = {key: value for key, value in (TINY | MICRO).items() if key != "SEED"} | QUICK
    settings |= {
        "MODEL.BACKBONE.NAME": "build_timm_fpn_backbone",
        "MODEL.BACKBONE.TIMM_NAME": "test_convnext",
        "DA.GLOBAL.CONTEXT": True,
        "TEST.DETECTIONS_PER_IMAGE": 700,
    }
    run = tmp_path_factory.mktemp("parent")
    data = (pair / "clear/train.json", pair / "fog/train")
    adapt(*data, out=run, method="sw", preset="cpu", class_map=["disc=ball"], overrides=settings, report=False)
    return run


@pytest.mark.parametrize("preset", ["cpu", "r101-c4"])
def test_a_run_passes_on_its_detector_classes_and_class_map(preset, parent_run, pair, tmp_path):
    source = write_coco_subset(pair, tmp_path, {"square": "star", "triangle": "triangle", "disc": "disc"})
    options = {"weights": parent_run, "preset": preset, "overrides": QUICK | {"SOLVER.BASE_LR": 1e-30}}
    adapted = adapt_from_weights(tmp_path, source, **options)
    cfg = open_run(tmp_path / "run")
    assert cfg.MODEL.CLASS_NAMES == ["ball", "square", "triangle", "star"]
    assert (cfg.TEST.DETECTIONS_PER_IMAGE, cfg.MODEL.BACKBONE.TIMM_NAME) == (700, "test_convnext")
    # The parent's last 8 columns read a context vector, which the default method lacks.
    assert_close(adapted[SCORES][[0, 1, 2, 4]], read_saved_weights(parent_run)[SCORES][:, :-8])


def test_new_rules_rename_and_drop_a_runs_classes(parent_run, pair, tmp_path):
    options = ["--class-map", "ball=circle", "--class-map", "square=", "--preset", "cpu", "--weights", parent_run]
    arguments = ["--source", pair / "clear/train.json", "--no-report", "--out", tmp_path, *options]
    result = run_cli("adapt", *arguments, *flatten_overrides(QUICK))
    assert "already know circle, triangle" in result.stderr
    assert open_run(tmp_path).MODEL.CLASS_NAMES == ["circle", "triangle"]


def test_a_run_with_the_users_backbone_and_key_can_start_another(parent_run, tmp_path):
    run = shutil.copytree(parent_run, tmp_path / "parent")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["MODEL"]["BACKBONE"]["NAME"] = "build_named_timm_backbone"
    (run / "config.yaml").write_text(yaml.safe_dump(config | {"PROJECT": {"EXTRACTOR": "test_convnext"}}))
    with pytest.raises(UserError, match="build_named_timm_backbone, which is not registered"):
        read_detector_settings(run, None, ())

    @BACKBONE_REGISTRY.register()
    def build_named_timm_backbone(cfg, input_shape):
        return build_timm_fpn(cfg.PROJECT.EXTRACTOR, ["res2", "res3"], 8, "", "sum")

    cfg = compose_config("vgg16", "sw", [], QUICK, read_detector_settings(run, None, ()))
    loaded = load_detector(cfg).state_dict()
    assert all(torch.equal(loaded[key], value) for key, value in read_saved_weights(run).items() if "local" not in key)


def test_a_stock_config_keeps_its_flip_and_loses_its_display_threshold(tmp_path):
    settings = {
        "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.7,
        "INPUT.RANDOM_FLIP": "none",
        "MODEL.ROI_HEADS.NUM_CLASSES": 20,
        "DATASETS.TRAIN": ("voc_2007_trainval",),
    }
    write_stock_detector(tmp_path, "FPN", settings)
    cfg = compose_config("cpu", "auto", [], [], read_detector_settings(tmp_path / "stock.pth", None, ()))
    assert (cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST, cfg.INPUT.RANDOM_FLIP) == (0.05, "none")
    assert (cfg.MODEL.WEIGHTS_CLASSES[:2], cfg.MODEL.INHERITED_CLASSES) == (["aeroplane", "bicycle"], [])


def test_weights_in_the_config_bring_their_conventions(pair, tmp_path):
    write_caffe2_backbone(tmp_path / "R-50.pkl", {})
    overrides = TINY | RESNET50 | QUICK | {"MODEL.WEIGHTS": tmp_path / "R-50.pkl"}
    adapt_from_weights(tmp_path, pair / "clear/train.json", weights=None, overrides=overrides)
    assert MSRA_CONVENTIONS.items() <= flatten_config(open_run(tmp_path / "run")).items()


def test_weights_that_do_not_fit_their_description_are_refused(pair, tmp_path):
    source = pair / "clear/train.json"
    write_stock_detector(tmp_path, "FPN")
    with pytest.raises(UserError, match="2 names"):
        adapt_from_weights(tmp_path, source, weights_classes=["a", "b"])
    with pytest.raises(UserError, match="do not fit"):
        adapt_from_weights(tmp_path, source, overrides=QUICK | {"MODEL.ROI_BOX_HEAD.FC_DIM": 7})
    (tmp_path / "config.yaml").write_text("MODEL: {META_ARCHITECTURE: RetinaNet}")
    with pytest.raises(UserError, match="RetinaNet"):
        adapt_from_weights(tmp_path, source)
    (tmp_path / "config.yaml").write_text("MODEL: {ROI_HEADS: {NAME: CascadeROIHeads}}")
    with pytest.raises(UserError, match="CascadeROIHeads, which cannot be adapted"):
        adapt_from_weights(tmp_path, source)
    (tmp_path / "config.yaml").unlink()
    with pytest.raises(UserError, match="--weights-config"):
        adapt_from_weights(tmp_path, source)
