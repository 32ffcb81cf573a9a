import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from lxml import etree
from pycocotools.coco import COCO

from dafrcnn_ext import UserError, adapt, select_images
from dafrcnn_ext.analysis.image_selection import ImageSummary, choose_images
from dafrcnn_ext.data import load_dataset
from dafrcnn_ext.evaluation import DETECTION
from dafrcnn_ext.runs.directory import read_saved_config
from dafrcnn_ext.workflows import select

from .conftest import MICRO, TINY, run_cli


def make_summary(seed, labels=(), scene=0.0, brightness=0):
    """An image with a detection of each of `labels`. Images of one `seed` differ only by their `brightness`."""
    detections = np.array([(0, label, (0, 0, 20, 20), 0.7) for label in labels], DETECTION)
    thumbnail = np.random.default_rng(seed).integers(200, size=(32, 32, 3), dtype=np.uint8) + brightness
    return ImageSummary(detections, np.full(9, scene), thumbnail)


def test_a_rare_class_is_covered_before_more_of_a_frequent_one():
    summaries = [*(make_summary(seed, [0] * 5) for seed in range(9)), make_summary(9, [1])]
    assert 9 in choose_images(summaries, 2)


def test_a_frequent_scene_comes_before_a_crowded_outlier():
    summaries = [make_summary(0, [0] * 50, scene=5.0), *(make_summary(seed, [0]) for seed in range(1, 12))]
    assert choose_images(summaries, 1) != [0]


def test_with_no_detection_the_scenes_are_covered():
    summaries = [make_summary(seed, scene=seed // 4) for seed in range(12)]
    assert {index // 4 for index in choose_images(summaries, 3)} == {0, 1, 2}


def test_similar_frames_come_last_and_near_duplicates_never():
    frames = [make_summary(0, [0] * 5, brightness=brightness) for brightness in (0, 3, 40)]
    summaries = [*frames, make_summary(1)]
    assert choose_images(summaries, 4) in ([0, 3, 2], [1, 3, 2])
    assert choose_images(summaries, 4, labelled_count=1) == [3, 2]


@pytest.fixture(scope="module")
def parent_run(pair, tmp_path_factory):
    run = tmp_path_factory.mktemp("parent")
    adapt(pair / "clear/train.json", out=run, method="source-only", preset="cpu", overrides=TINY | MICRO, report=False)
    return run


@pytest.fixture
def selection(parent_run, pair, tmp_path, monkeypatch):
    """The directory of three images that `select` chose, whose pre-labels include the weak detections."""
    monkeypatch.setattr(select, "CONFIDENT_SCORE", 0)
    out = tmp_path / "selection"
    output = run_cli("select", parent_run, pair / "fog/train", "--image-count", 3, "--out", out, "--json")
    paths = list(map(Path, json.loads(output.stdout)["images"]))
    assert "8/8" in output.stderr
    assert {path.name: path.read_bytes() for path in paths} == {f.name: f.read_bytes() for f in out.glob("images/*")}
    return out


def export_label_studio(selection, file):
    """Accept every prediction, as Label Studio's JSON export then has it."""
    tasks = json.loads((selection / "label-studio-tasks.json").read_text())
    exported = [task | {"annotations": [task["predictions"][0] | {"completed_by": 1}]} for task in tasks]
    file.write_text(json.dumps(exported))
    return file


def test_both_tools_get_the_same_boxes_and_an_export_reads_from_anywhere(selection, tmp_path):
    prelabels = load_dataset(f"{selection / 'prelabels.json'}:score=0")
    exported = load_dataset(str(export_label_studio(selection, tmp_path / "export.json")))
    assert len(COCO(selection / "prelabels.json").anns) >= len(prelabels.objects) > 0
    assert list(map(exported.path, range(3))) == list(map(prelabels.path, range(3)))
    assert exported.reindex_classes(prelabels.classes).objects["label"].tolist() == prelabels.objects["label"].tolist()
    assert exported.objects["box"] == pytest.approx(prelabels.objects["box"], abs=1e-3)
    cvat_names = [label["name"] for label in json.loads((selection / "cvat-labels.json").read_text())]
    assert etree.parse(selection / "label-studio-config.xml").xpath("//Label/@value") == cvat_names
    assert cvat_names == ["disc", "square", "triangle"]


def test_the_directory_has_labels_only_once_an_export_is_saved_in_it(selection, pair, tmp_path):
    arguments = ["--source", pair / "clear/train.json", "--labelled-target", selection, "--out", tmp_path / "run"]
    assert "label" in run_cli("adapt", *arguments, status=2).stderr
    box = '<box label="disc" xtl="1" ytl="2" xbr="30" ybr="40"/>'
    images = [f'<image name="{path.name}" width="64" height="64">{box}</image>' for path in selection.glob("images/*")]
    (selection / "annotations.xml").write_text(f"<annotations>{''.join(images)}</annotations>")
    assert load_dataset(str(selection)).objects["box"].tolist() == [[1, 2, 30, 40]] * 3


def test_the_continuation_is_short_and_a_second_round_leaves_its_labels_out(selection, parent_run, pair, tmp_path):
    first_names = {path.name for path in selection.glob("images/*")}
    excluded = select_images(parent_run, pair / "fog/train", 5, exclude=selection)
    export_label_studio(selection, selection / "export.json")
    data = {"source": pair / "clear/train.json", "target": pair / "fog/train", "labelled_target": selection}
    overrides = {"FIT.STEP_RANGE": [25, 25], "MODEL.DEVICE": "cpu"}
    results = adapt(**data, weights=parent_run, out=tmp_path / "next", overrides=overrides, report=False)
    assert results["steps"] == 25 * read_saved_config(tmp_path / "next").FIT.STEP_FRACTION < 25 / 3
    shutil.rmtree(selection)
    continued = select_images(tmp_path / "next", pair / "fog/train", 5)
    for result in (excluded, continued):
        assert result["candidate_count"] == 5
        assert not first_names & {Path(path).name for path in result["images"]}
    with pytest.raises(UserError, match=r"image_count is 6, .* 3 are labelled already"):
        select_images(tmp_path / "next", pair / "fog/train", 6)


def test_images_of_one_name_keep_their_directories(parent_run, pair, tmp_path):
    for site, name in (("north", "0001.png"), ("south", "0002.png")):
        (tmp_path / "sites" / site).mkdir(parents=True)
        shutil.copy(pair / "fog/train" / name, tmp_path / "sites" / site / "a #1.png")
    select_images(parent_run, tmp_path / "sites", 2, tmp_path / "out")
    exported = load_dataset(str(export_label_studio(tmp_path / "out", tmp_path / "export.json")), labels=False)
    assert sorted(exported.files) == ["images/north/a #1.png", "images/south/a #1.png"]


def test_an_earlier_selection_is_never_replaced(selection, parent_run, pair):
    assert "not empty" in run_cli("select", parent_run, pair / "fog/train", "--out", selection, status=2).stderr
