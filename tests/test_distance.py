import json
import shutil

import numpy as np
import pytest
import timm
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone, build_model
from hypothesis import given
from hypothesis import strategies as st

from dafrcnn_ext import UserError, distance
from dafrcnn_ext.analysis import ClassMeans, compute_emd, probe
from dafrcnn_ext.data import load_dataset

from .conftest import build_tiny_config, run_cli


def accumulate_means(features, labels, classes="abc"):
    side = ClassMeans(classes)
    for feature, label in zip(features, labels, strict=True):
        side.add(np.array([feature], float), np.array([label]))
    return side


def test_the_known_answer():
    result = compute_emd(
        accumulate_means([(-1, 0), (1, 0), (0, 0), (4, 0)], [0, 0, 0, 1]), accumulate_means([(0, 3), (4, 3)], [0, 1])
    )
    assert (result.emd, result.per_class) == (pytest.approx(3.5), {"a": 3, "b": 3})
    assert result.flow == pytest.approx(np.array([[0.5, 0.25], [0, 0.25]]))
    assert result.normalized == pytest.approx(3.5 / (14 / 6))


@given(st.integers(0, 999), st.integers(1, 9), st.integers(1, 9))
def test_it_is_symmetric_and_zero_from_a_set_to_itself(seed, first, second):
    random = np.random.default_rng(seed)
    one, other = (accumulate_means(random.normal(size=(n, 5)), random.integers(3, size=n)) for n in (first, second))
    assert compute_emd(one, one).emd == pytest.approx(0)
    assert compute_emd(one, other).emd == pytest.approx(compute_emd(other, one).emd)


def test_a_class_that_one_side_lacks_flows_to_the_others():
    result = compute_emd(
        accumulate_means([(0, 0), (6, 0)], [0, 1], ["Cat", "dog"]), accumulate_means([(0, 0)], [1], ["bird", "cat"])
    )
    assert (result.emd, result.per_class, result.target_boxes) == (3, {"Cat": 0}, {"cat": 1})


def test_the_command_measures_boxes(finished_run, pair):
    def emd(source, target):
        return json.loads(run_cli("distance", finished_run, "--source", source, "--target", target, "--json").stdout)

    clear = pair / "clear/test.json"
    fog = pair / "fog/test.json"
    assert emd(clear, clear)["emd"] == pytest.approx(0)
    assert emd(clear, fog)["emd"] == pytest.approx(emd(fog, clear)["emd"])
    assert emd(clear, fog)["emd"] > 0


def test_an_unlabelled_target_uses_confident_detections_and_says_so(finished_run, pair, tmp_path, monkeypatch):
    shutil.copytree(pair / "clear/test", tmp_path / "monday")
    command = ["distance", finished_run, "--source", pair / "clear/train.json", "--target", tmp_path]
    monkeypatch.setattr(probe, "CONFIDENT_SCORE", 0.05)
    assert all(text in run_cli(*command).stdout for text in ("confident detections", "Flow"))
    monkeypatch.setattr(probe, "CONFIDENT_SCORE", 1.1)
    assert "no detection" in run_cli(*command, status=2).stderr


def test_class_directories_by_a_run_and_by_a_plain_network(finished_run, pair, tmp_path, monkeypatch):
    for domain in ("clear", "fog"):
        for name, number in (("a", 1), ("a", 2), ("b", 3)):
            (tmp_path / domain / name).mkdir(parents=True, exist_ok=True)
            shutil.copy(pair / domain / f"test/000{number}.png", tmp_path / domain / name)
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained, **rest: create(name, **rest))
    for run in (finished_run, "timm://resnet18"):
        result = distance(run, tmp_path / "clear", tmp_path / "fog")
        assert (result.source_boxes, result.target_boxes, result.emd > 0) == ({"a": 2, "b": 1}, {"a": 2, "b": 1}, True)
    with pytest.raises(UserError, match="detects nothing"):
        distance("timm://resnet18", pair / "clear/test.json", pair / "fog/test")


def test_a_misspelt_class_map_is_refused(finished_run, pair):
    with pytest.raises(UserError, match="dsic"):
        distance(finished_run, pair / "clear/test.json", pair / "fog/test.json", class_map={"dsic": None})


class CoarseFirstBackbone(Backbone):
    """A user's backbone without an FPN, whose maps have other names than the preset's, the coarsest first."""

    def __init__(self, cfg, input_shape):
        super().__init__()
        self.layers = torch.nn.ModuleDict(
            {f"p{level}": torch.nn.Conv2d(3, 8, 2**level, 2**level) for level in (4, 3, 2)}
        )

    def output_shape(self):
        return {name: ShapeSpec(8, stride=layer.stride[0]) for name, layer in self.layers.items()}

    def forward(self, images):
        return {name: layer(images) for name, layer in self.layers.items()}


@pytest.mark.parametrize(
    "backbone",
    [{"NAME": "CoarseFirstBackbone"}, {"NAME": "build_timm_fpn_backbone", "TIMM_NAME": "convnext_atto"}],
    ids=["registered", "timm"],
)
def test_a_probe_reads_any_backbone_under_autocast(pair, monkeypatch, backbone):
    monkeypatch.setitem(BACKBONE_REGISTRY._obj_map, "CoarseFirstBackbone", CoarseFirstBackbone)
    monkeypatch.setattr(probe, "load_detector", lambda cfg: build_model(cfg).eval())
    settings = {f"MODEL.BACKBONE.{key}": value for key, value in backbone.items()} | {"MODEL.PRECISION": "bfloat16"}
    opened = probe.Probe(build_tiny_config(settings=settings))
    autocast_states = []
    opened.bottom_up.register_forward_hook(lambda *_: autocast_states.append(torch.is_autocast_enabled("cpu")))
    output = next(opened.inspect_images(load_dataset(str(pair / "clear/test.json"))))
    assert autocast_states == [True]
    heatmap = output.compute_heatmap()
    assert heatmap.shape == (4, 4)
    assert heatmap.std() > 0.05 * heatmap.mean()
