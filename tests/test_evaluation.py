import contextlib
import io
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from pycocotools import mask as mask_utils
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pytest import approx

from dafrcnn_ext import UserError
from dafrcnn_ext.data.dataset import IGNORED_REGION, OBJECT, Dataset, sort_by_image
from dafrcnn_ext.data.formats.coco import convert_to_coco
from dafrcnn_ext.evaluation import (
    DETECTION,
    DetectionEvaluator,
    Matches,
    build_evaluator,
    score_detections,
    summarize_scores,
)
from dafrcnn_ext.evaluation.coco import compute_coco_ap
from dafrcnn_ext.evaluation.voc import compute_average_precision, compute_voc07_ap

from .conftest import build_tiny_config

A = (0, 0, 10, 10)
B = (20, 20, 40, 40)
C = (60, 60, 70, 70)
METRICS = pytest.mark.parametrize("metric", ["coco", "voc07"])


def make_dataset(*objects):
    """Each object is (image, label, box, crowd, difficult)."""
    rows = np.array([(*row, 0) for row in objects], OBJECT)
    return Dataset("test", "coco", Path(), ["a", "b", "c"], [0, "x", 7], np.full((3, 2), 100), ("cat", "dog"), rows)


def make_detections(*rows):
    """Each row is (image, label, box), in order of falling score."""
    return np.array([(*row, 1 - rank / 100) for rank, row in enumerate(rows)], DETECTION)


def compute_ap50(dataset, detections, metric):
    return score_detections(dataset, detections, metric)["bbox"]["AP50"]


def test_hit_miss_hit():
    hits = np.array([True, False, True])
    assert compute_average_precision(hits, 2) == approx(0.848485, abs=1e-6)
    assert compute_average_precision(hits, 2, eleven_points=False) == approx(0.833333, abs=1e-6)
    dataset = make_dataset((0, 0, A, 0, 0), (2, 0, B, 0, 0))
    detections = make_detections((0, 0, A), (1, 0, B), (2, 0, B))
    assert compute_ap50(dataset, detections, "voc07") == approx(84.8485, abs=1e-4)
    assert compute_ap50(dataset, detections, "coco") == approx(100 * (51 + 50 * 2 / 3) / 101)


def test_a_recall_of_exactly_three_tenths_counts():
    assert compute_average_precision(np.ones(3, bool), 10) == approx(4 / 11)


def test_voc_counts_a_second_detection_as_a_false_positive():
    dataset = make_dataset((0, 0, A, 0, 0), (0, 0, B, 0, 0))
    assert compute_voc07_ap(dataset, make_detections((0, 0, A), (0, 0, A), (0, 0, B)))[0, 0] == approx(0.848485)


@METRICS
def test_classes_are_scored_separately_at_each_threshold(metric):
    dataset = make_dataset((0, 0, A, 0, 0), (0, 1, B, 0, 0))
    scores = summarize_scores(score_detections(dataset, make_detections((0, 0, (0, 0, 10, 7.2)), (0, 1, A)), metric))
    assert scores["per_class"] == approx({"cat": 100, "dog": 0})
    assert scores["per_class_AP"] == approx({"cat": 50, "dog": 0})
    assert [scores["AP"], scores["AP50"], scores["AP75"]] == approx([25, 50, 0])


@METRICS
def test_a_difficult_object_need_not_be_found_and_its_detections_are_not_counted(metric):
    dataset = make_dataset((0, 0, A, 0, 0), (0, 0, B, 0, 1), (0, 0, C, 0, 1))
    assert compute_ap50(dataset, make_detections((0, 0, C), (0, 0, C), (0, 0, A)), metric) == approx(100)


@METRICS
@pytest.mark.parametrize(("crowd_label", "expected"), [(0, 100), (1, 50)])
def test_a_detection_inside_a_crowd_of_its_class_is_not_counted(metric, crowd_label, expected):
    dataset = make_dataset((0, crowd_label, (50, 50, 100, 100), 1, 0), (0, 0, B, 0, 0))
    assert compute_ap50(dataset, make_detections((0, 0, C), (0, 0, B)), metric) == approx(expected)


@METRICS
@pytest.mark.parametrize(("region", "expected"), [((0, 0, 100, 100), 100), ((66, 0, 100, 100), 50)])
def test_a_detection_mostly_inside_an_ignored_region_counts_only_as_a_hit(metric, region, expected):
    dataset = replace(make_dataset((0, 1, B, 0, 0)), ignored_regions=np.array([(0, region)], IGNORED_REGION))
    detections = make_detections((0, 1, C), (0, 1, B))
    assert compute_ap50(dataset, detections, metric) == approx(expected)
    assert Matches.from_detections(dataset, detections).compute_ap50(np.ones(3)) == approx(expected)


@METRICS
def test_no_detections_score_zero_and_undefined_scores_have_no_key(metric):
    scores = summarize_scores(DetectionEvaluator(make_dataset((1, 1, A, 0, 0)), metric).evaluate())
    expected = {"AP": 0, "AP50": 0, "AP75": 0, "per_class": {"dog": 0}, "per_class_AP": {"dog": 0}}
    assert scores == expected | ({"APs": 0} if metric == "coco" else {})
    with pytest.raises(UserError, match="no object to score"):
        DetectionEvaluator(make_dataset((1, 1, A, 1, 0)), metric).evaluate()


def make_random_scene(seed):
    """Overlapping boxes of every size on a coarse grid, so that overlaps and scores have ties."""
    generator = np.random.default_rng(seed)
    objects = np.zeros(60, OBJECT)
    objects["image"] = generator.integers(3, size=60)
    objects["label"] = generator.integers(2, size=60)
    objects["crowd"] = generator.random(60) < 0.1
    corners = 8 * generator.integers(3, size=(60, 2))
    objects["box"] = np.hstack([corners, corners + generator.choice([24, 32, 40, 96, 112], (60, 2))])
    objects = sort_by_image(objects)
    objects["segmentation"] = np.arange(1, 61)
    polygons = [[[x, y, right, y, right, bottom, x + 8, bottom]] for x, y, right, bottom in objects["box"].tolist()]
    areas = 0.9 * (objects["box"][:, 2:] - objects["box"][:, :2]).prod(axis=1)
    dataset = replace(make_dataset(), ids=[9, 2, 5], sizes=np.full((3, 2), 140), objects=objects)
    detections = np.zeros(150, DETECTION)
    detections[["image", "label", "box"]] = objects[generator.integers(60, size=150)][["image", "label", "box"]]
    detections["box"] += 4 * generator.integers(-1, 2, (150, 4))
    detections["score"] = generator.integers(20, size=150) / 20
    return replace(dataset, segmentations=polygons, segmentation_areas=areas), detections


@pytest.mark.parametrize("task", ["bbox", "segm"])
@pytest.mark.parametrize("seed", range(6))
def test_coco_ap_equals_pycocotools(seed, task):
    dataset, detections = make_random_scene(seed)
    results = convert_to_coco(dataset, detections)["annotations"]
    masks = mask_utils.frPyObjects(np.array([row["bbox"] for row in results]), 140, 140) if task == "segm" else None
    for row, mask in zip(results, masks or (), strict=False):
        row["segmentation"] = dict(mask)
        del row["bbox"]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = json.loads(json.dumps(convert_to_coco(dataset, dataset.objects)))
        truth.createIndex()
        reference = COCOeval(truth, truth.loadRes(results), task)
        reference.params.maxDets = [20]
        reference.evaluate()
        reference.accumulate()
    precision = reference.eval["precision"][..., 0]
    expected = np.where(precision < 0, np.nan, precision).mean(axis=1).transpose(2, 0, 1)
    np.testing.assert_allclose(compute_coco_ap(dataset, detections, 20, masks), expected, atol=1e-12)


def test_a_mask_head_is_scored_where_the_dataset_has_masks():
    dataset = make_dataset((0, 0, B, 0, 0))
    cfg = build_tiny_config(settings={"MODEL.MASK_ON": True})
    assert "segm" not in build_evaluator(cfg, dataset).evaluate()
    dataset.objects["segmentation"] = 1
    evaluator = build_evaluator(cfg, replace(dataset, segmentations=[[[20, 20, 40, 20, 40, 30, 20, 30]]]))
    masks = torch.zeros(1, 100, 100, dtype=torch.bool)
    masks[0, 20:36, 20:40] = True  # IoU 0.625
    fields = {"pred_boxes": Boxes(torch.tensor([B])), "pred_classes": torch.tensor([0]), "scores": torch.ones(1)}
    evaluator.process([{"image_id": 0}], [{"instances": Instances((100, 100), pred_masks=masks, **fields)}])
    scores = summarize_scores(evaluator.evaluate())
    assert [scores["AP"], scores["segm"]["AP"], scores["segm"]["per_class"]["cat"]] == approx([100, 30, 100])


def test_matches_keep_their_classes_and_detections(tmp_path):
    detections = make_detections((0, 0, A), (1, 1, B))
    Matches.from_detections(make_dataset((0, 0, A, 0, 0)), detections).save(tmp_path / "matches.npz")
    matches = Matches.load(tmp_path / "matches.npz")
    assert matches.classes == ("cat", "dog")
    assert matches.hit.tolist() == [True, False]
    assert (matches.detections == detections).all()
