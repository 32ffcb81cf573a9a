import shutil

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.structures import Boxes, Instances
from PIL import Image
from torch.testing import assert_close

from dafrcnn_ext import DATrainer, build_da_train_loader
from dafrcnn_ext.data import load_dataset
from dafrcnn_ext.evaluation import DETECTION
from dafrcnn_ext.runs import open_run
from dafrcnn_ext.self_training import pseudo_labels, target_scale
from dafrcnn_ext.self_training.views import FUSED_DETECTION, View, detect_in_views, fuse_detections
from dafrcnn_ext.workflows.train import train

from .conftest import MICRO, are_weights_equal, build_tiny_config, build_trainer_class, read_saved_weights

CLASS_NAMES = {"MODEL.CLASS_NAMES": ["a", "b", "c"]}


class BrightBoxDetector:
    """Finds the bounding box of the bright pixels, as class 0, if its side is within `side_range`."""

    def __init__(self, side_range=(0, 10**4)):
        self.side_range = side_range

    def inference(self, inputs, do_postprocess):
        image = inputs[0]["image"]
        rows, columns = (image[0] > 127).nonzero().T
        box = torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
        score = float(self.side_range[0] <= box[0, 2] - box[0, 0] <= self.side_range[1])
        fields = {"pred_boxes": Boxes(box), "scores": torch.tensor([score]), "pred_classes": torch.tensor([0])}
        return [Instances(image.shape[1:], **fields)]


def write_bright_boxes(directory, side, count=1):
    pixels = np.zeros((128, 192, 3), np.uint8)
    pixels[8 : 8 + side, 16 : 16 + side] = 255
    for index in range(count):
        Image.fromarray(pixels).save(directory / f"{index}.png")
    return load_dataset(str(directory), labels=False)


@pytest.mark.parametrize("flip", ["horizontal", "vertical", "none"])
def test_every_views_detections_are_in_the_images_own_pixels(flip, tmp_path):
    cfg = build_tiny_config(settings={"INPUT.RANDOM_FLIP": flip})
    views = [View(), View(1.5, is_flipped=True)]
    ((plain, flipped),) = detect_in_views(cfg, BrightBoxDetector(), write_bright_boxes(tmp_path, 32), views)
    assert plain["box"].tolist() == [[16, 8, 48, 40]]
    assert flipped["box"][0] == pytest.approx([16, 8, 48, 40])


def test_fusion_averages_matches_and_halves_the_others():
    first = np.array([(0, 0, (0, 0, 10, 10), 0.9), (0, 1, (50, 50, 60, 60), 0.8)], DETECTION)
    second = np.array([(0, 2, (50, 50, 60, 60), 0.2), (0, 0, (2, 0, 12, 10), 0.3)], DETECTION)
    fused = fuse_detections(first, second)
    assert fused["label"].tolist() == [0, 1, 2]
    assert fused["score"] == pytest.approx([0.6, 0.4, 0.1])
    assert fused["min_score"] == pytest.approx([0.3, 0, 0])
    assert fused["box"][0] == pytest.approx([0.5, 0, 10.5, 10])
    assert len(fuse_detections(first[:0], second[:0])) == 0


def test_each_class_has_its_own_limit_between_ignored_regions_and_negatives(tmp_path):
    rows = [(0, 0.9), (0, 0.61), (0, 0.3), (0, 0.1), (1, 0.3), (1, 0.2)]
    detections = np.array([(0, label, (0, 0, 9, 9), score, score) for label, score in rows], FUSED_DETECTION)
    cfg = build_tiny_config("auto", settings=CLASS_NAMES | {"TEACHER.THRESHOLD": 0.7, "TEACHER.DOUBT": 0.5})
    labels = pseudo_labels.select_pseudo_labels(cfg, write_bright_boxes(tmp_path, 9), detections, 1.0)
    assert labels.dataset.objects[["label", "crowd"]].tolist() == [(0, False), (0, True), (1, True), (1, True)]
    assert labels.hard_negatives[["label", "score"]].tolist() == [(0, 0.3)]
    assert labels.unlabelled_classes == [1, 2]


@pytest.mark.parametrize(
    ("score", "expected"), [(0.4, (0, 0)), (0.6, (0, 0.5)), (0.775, (0.25, 0.75)), (0.85, (0.5, 0.5)), (1, (1, 0))]
)
def test_a_score_near_a_limit_falls_on_either_side_of_it(score, expected, tmp_path):
    """`expected` is the fractions that are objects and ignored regions."""
    count = 1000
    rows = [(0, 0, (0, 0, 9, 9), 1, 1)] * count + [(0, 0, (1, 1, 9, 9), score, score)] * count
    cfg = build_tiny_config("auto", settings=CLASS_NAMES | {"TEACHER.DOUBT": 0.6})
    detections = np.array(rows, FUSED_DETECTION)
    labels = pseudo_labels.select_pseudo_labels(cfg, write_bright_boxes(tmp_path, 9), detections, 1.0)
    is_ignored = labels.dataset.objects["crowd"][labels.dataset.objects["box"][:, 0] == 1]
    assert ((~is_ignored).sum() / count, is_ignored.sum() / count) == pytest.approx(expected, abs=0.05)
    assert len(labels.hard_negatives) == (count if score == 0.4 else 0)


@pytest.mark.parametrize(("side", "expected"), [(16, 2), (30, 1), (64, 0.5)])
def test_the_target_scale_restores_the_sources_object_size(side, expected, tmp_path):
    cfg = build_tiny_config("auto", settings={"MODEL.OBJECT_SIZES": [16.0]})
    dataset = write_bright_boxes(tmp_path, side, 10)
    detections = target_scale.detect_across_scales(cfg, BrightBoxDetector((10, 24)), dataset)
    assert len(detections) == 10
    assert target_scale.estimate_scale_factor(cfg, dataset, detections[:3]) is None
    factor = target_scale.measure_scale_factor(cfg, BrightBoxDetector((10, 24)), dataset, 1)
    assert factor == (1 if expected == 1 else pytest.approx(expected, rel=0.1))


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(40, 16), (200, 8), (40, 16)], 1),
        ([(40, 8), (200, 16), (40, 8)], 2),
        ([(40, 16), (200, 8), (1, 8)], 2**0.5),
        ([(target_scale.MIN_OBJECT_COUNT - 1, 8)] * 3, 2),
    ],
)
def test_each_class_has_one_vote_on_the_target_scale(groups, expected, tmp_path):
    """`groups` has each class's detection count and side."""
    cfg = build_tiny_config("auto", settings={"MODEL.OBJECT_SIZES": [16.0] * 3, "INPUT.MIN_SIZE_TEST": 0})
    rows = [(0, label, (0, 0, side, side), 1, 1) for label, (count, side) in enumerate(groups) for _ in range(count)]
    factor = target_scale.estimate_scale_factor(cfg, write_bright_boxes(tmp_path, 9), np.array(rows, FUSED_DETECTION))
    assert factor == pytest.approx(expected)


@pytest.mark.parametrize(
    ("estimates", "expected"),
    [
        ({6: 1.05}, 1),
        ({6: 1.4, 32: 1.2}, 1),
        ({6: 0.7, 32: 0.9}, 1),
        ({6: 1.2, 32: 1.5}, 1.5),
        ({6: None, 32: 0.5}, 0.5),
        ({6: None, 32: None}, 1),
    ],
)
def test_a_few_images_never_change_the_target_scale(estimates, expected, tmp_path, monkeypatch):
    """`estimates` has the factor for each number of images that is expected to be measured."""
    remaining = dict(estimates)
    monkeypatch.setattr(target_scale, "detect_across_scales", lambda *_: None)
    monkeypatch.setattr(target_scale, "estimate_scale_factor", lambda cfg, sample, _: remaining.pop(len(sample)))
    assert target_scale.measure_scale_factor(None, None, write_bright_boxes(tmp_path, 9, 40), 1) == expected
    assert not remaining


def test_the_measured_scale_is_saved_and_applied_once(run_config, tmp_path, monkeypatch):
    monkeypatch.setattr(target_scale, "estimate_scale_factor", lambda *_: 1.5)
    scale_factors = []
    record_scale = build_trainer_class(
        after_step=lambda trainer: scale_factors.append(trainer.data_loader.sampler.pseudo_labelled)
    )
    settings = MICRO | {"FIT.TARGET_SCALE": True}
    train(run_config("auto", settings=settings), trainer_class=record_scale)
    assert not scale_factors[0]
    assert [pool.fields["scale_factor"] for pool in scale_factors[-1]] == [1.5]
    train(run_config("auto", settings=settings | {"SOLVER.MAX_ITER": 6}), resume=True)
    settings = open_run(tmp_path / "run").INPUT
    assert (settings.MIN_SIZE_TRAIN, settings.MIN_SIZE_TEST) == ((64,), 96)


def test_the_teacher_is_the_running_average_and_the_final_model(run_config, tmp_path):
    name = "roi_heads.box_predictor.cls_score.weight"
    students = []
    record_student = build_trainer_class(
        after_step=lambda trainer: students.append(trainer.detector.state_dict()[name].clone())
    )
    settings = MICRO | {"TEACHER.MEMORY": 0.5, "DATASETS.TARGET": [], "SOLVER.BASE_LR": 0.01}
    train(run_config("auto", settings=settings), trainer_class=record_student)
    # The average moves by 1 / (MEMORY * step): all the way in steps 1 and 2, then by 2/3 and by 1/2.
    expected = students[1] / 6 + students[2] / 3 + students[3] / 2
    assert_close(read_saved_weights(tmp_path / "run")[name], expected, rtol=0, atol=1e-6)
    assert (expected - students[3]).abs().max() > 1e-3


def test_each_round_labels_the_next_images(run_config, pair, tmp_path, monkeypatch):
    target = tmp_path / "target"
    for copy in range(5):
        shutil.copytree(pair / "fog/train", target / str(copy))
    labelled_files = []

    def record_files(cfg, model, dataset):
        labelled_files.append(set(dataset.files))
        return np.empty(0, FUSED_DETECTION)

    monkeypatch.setattr(pseudo_labels, "generate_fused_detections", record_files)
    settings = {"DATASETS.TARGET": [str(target)], "TEACHER.BURN_IN": 0.5, "TEACHER.ROUNDS": 2, "TEACHER.CHECKS": 1}
    rounds = train(run_config("auto", settings=MICRO | settings))["self_training_rounds"]
    assert [(entry["step"], entry["image_count"]) for entry in rounds] == [(2, 32), (3, 32)]
    assert len(set.union(*labelled_files)) == 40


def test_a_stock_mapper_self_trains_too(run_config):
    mapped = []

    class StockMapperTrainer(DATrainer):
        @classmethod
        def build_train_loader(cls, cfg):
            mapper = DatasetMapper(cfg, True)
            return build_da_train_loader(cfg, lambda record: mapped.append(record) or mapper(record))

    settings = {"TEACHER.TARGET_FRACTION": 1, "TEACHER.BURN_IN": 0.5, "TEACHER.THRESHOLD": 0.1}
    train(run_config("auto", settings=MICRO | settings), trainer_class=StockMapperTrainer)
    assert ["fog" in record["file_name"] for record in mapped] == [False] * 4 + [True] * 4
    assert any(not item["iscrowd"] for item in mapped[-1]["annotations"])


def test_under_alignment_pseudo_labelled_images_stay_in_the_target_stream(run_config):
    settings = {"DA.LOCAL.ENABLED": True, "DA.INSTANCE.ENABLED": True, "TEACHER.BURN_IN": 0, "TEACHER.CHECKS": 1}
    trainer = DATrainer(run_config("auto", settings=MICRO | settings))
    trainer.train()
    records = [record for record, _ in next(iter(trainer.data_loader.sampler))]
    for record, is_target in zip(records, [False, False, True, True], strict=True):
        tiles = [record, *record.get("tiles", [])]
        assert {("fog" in tile["file_name"], "is_pseudo_labelled" in tile) for tile in tiles} == {(is_target,) * 2}
    assert trainer.storage.history("loss_instance").latest() > 0


def test_auto_reads_no_label_of_the_target_or_the_evaluation_set(run_config, pair, tmp_path):
    settings = MICRO | {"TEACHER.THRESHOLD": 0.1, "TEACHER.CHECKS": 1}
    train(run_config("auto", settings=settings, out="bare"))
    labelled = {"DATASETS.TARGET": [str(pair / "fog/train.json")], "DATASETS.TEST": [str(pair / "fog/test.json")]}
    train(run_config("auto", settings=settings | labelled | {"TEST.EVAL_PERIOD": 1}, out="labelled"))
    assert are_weights_equal(read_saved_weights(tmp_path / "bare"), read_saved_weights(tmp_path / "labelled"))
