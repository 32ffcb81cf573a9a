from pathlib import Path

import numpy as np
import pytest

from dafrcnn_ext.config import compose_config
from dafrcnn_ext.data import Dataset
from dafrcnn_ext.data.dataset import OBJECT
from dafrcnn_ext.data.fitting import fit_to_data


def fit_config(count, image, box, preset="cpu", overrides=(), boxes_per_image=1, method="source-only"):
    image_indices = np.arange(count).repeat(boxes_per_image)
    objects = np.zeros(len(image_indices), OBJECT)
    objects["image"] = image_indices
    objects["box"][:, 2:] = box
    data = Dataset("", "coco", Path(), ["a"] * count, range(count), np.tile(image, (count, 1)), ("a",), objects)
    cfg = compose_config(preset, method, [], overrides)
    fit_to_data(cfg, [data])
    assert not (cfg.FIT.IMAGE_SIZE or cfg.FIT.ANCHORS or cfg.FIT.STEPS)
    return cfg


def test_large_objects_keep_the_presets_sizes():
    cfg = fit_config(100, (640, 480), (100, 100))
    assert (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.WINDOW, cfg.SOLVER.MAX_ITER) == (256, 0, 800)
    assert cfg.MODEL.ANCHOR_GENERATOR.SIZES == [[12, 20, 34], [56, 96, 160]]


def test_small_objects_get_larger_images_in_windows_and_tall_ones_tall_anchors():
    cfg = fit_config(100, (1600, 1200), (8, 32))
    assert (cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.WINDOW) == ((1184,), 1184, 320)
    assert cfg.MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS == [[2, 4, 8]]


def test_objects_too_small_for_any_image_size_get_smaller_anchors():
    cfg = fit_config(100, (2000, 1500), (6, 6))
    assert (cfg.INPUT.MAX_SIZE_TEST, cfg.MODEL.ANCHOR_GENERATOR.SIZES[0][0]) == (2048, 6)


def test_large_images_of_small_objects_get_a_tile_size_and_the_limits_of_one_tile():
    cfg = fit_config(2, (8000, 6000), (32, 32), boxes_per_image=40)
    assert (cfg.INPUT.TILE_SIZE_TRAIN, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.WINDOW) == (512, 256, 320)
    assert (cfg.MODEL.OBJECT_SIZES, cfg.MODEL.SOURCE_SCALE, cfg.SOLVER.MAX_ITER) == ([16.0], 0.5, 800)
    assert fit_config(2, (8000, 6000), (900, 900)).INPUT.TILE_SIZE_TRAIN == 0


def test_one_dense_image_raises_only_the_growth_of_the_limits():
    cfg = fit_config(10, (640, 480), (30, 30), boxes_per_image=[5] * 9 + [5000])
    assert (cfg.TEST.DETECTIONS_PER_IMAGE, cfg.MODEL.RPN.POST_NMS_TOPK_TEST) == (100, 300)
    assert cfg.TEST.DETECTION_GROWTH == 100


def test_steps_follow_the_datasets_size_with_their_warm_up():
    solver = fit_config(600, (640, 480), (100, 100)).SOLVER
    assert (solver.MAX_ITER, solver.WARMUP_ITERS) == (1200, 80)
    assert fit_config(10**4, (640, 480), (100, 100)).SOLVER.MAX_ITER == 3200


def test_crowded_images_get_a_higher_detection_limit():
    cfg = fit_config(10, (640, 480), (30, 30), boxes_per_image=500)
    assert (cfg.TEST.DETECTIONS_PER_IMAGE, cfg.MODEL.RPN.POST_NMS_TOPK_TEST) == (1000, 3000)


def test_what_the_user_or_a_paper_states_is_not_fitted():
    overrides = ["SOLVER.MAX_ITER", 750, "INPUT.MIN_SIZE_TEST", 256, "MODEL.ANCHOR_GENERATOR.SIZES", [[32], [64]]]
    cfg = fit_config(10**4, (4000, 3000), (12, 12), overrides=overrides)
    assert (cfg.SOLVER.MAX_ITER, cfg.INPUT.MIN_SIZE_TEST, cfg.MODEL.ANCHOR_GENERATOR.SIZES) == (750, 256, [[32], [64]])
    assert fit_config(10, (4000, 3000), (12, 12), "vgg16").INPUT.MIN_SIZE_TEST == 600


@pytest.mark.parametrize(("count", "expected"), [(200, 1600), (480, 1920), (1000, 3200)])
def test_training_in_windows_doubles_the_steps_within_the_range(count, expected):
    assert expected == fit_config(count, (1600, 1200), (8, 32)).SOLVER.MAX_ITER


def test_each_classs_object_size_is_measured_after_the_resize():
    assert fit_config(10, (1024, 512), (50, 200)).MODEL.OBJECT_SIZES == [50.0]
