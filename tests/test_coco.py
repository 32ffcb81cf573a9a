import json
import shutil

import numpy as np
import pytest
from pycocotools import mask as mask_utils

from dafrcnn_ext import UserError
from dafrcnn_ext.data import load_dataset
from dafrcnn_ext.data.formats.coco import write_coco
from dafrcnn_ext.evaluation import DETECTION

from . import writers
from .conftest import run_cli
from .writers import SCENE, convert_to_scene, write_file

TRIANGLE = [[10, 20, 40, 20, 25, 60]]
MASK = np.zeros((writers.HEIGHT, writers.WIDTH), np.uint8, order="F")
MASK[20:60, 10:40] = 1
RLE = {"size": list(MASK.shape), "counts": mask_utils.encode(MASK)["counts"].decode()}


def write_annotations(root, *rows):
    """Write a COCO file, indented, whose one image has a car for each of `rows`."""
    file = writers.write_coco(root, {"a": []})
    content = json.loads(file.read_text()) | {"annotations": [{"image_id": 0, "category_id": 7} | row for row in rows]}
    return str(write_file(file, json.dumps(content, indent=4)))


@pytest.mark.parametrize(
    "row",
    [
        {"bbox": [40, 60, -30, -40]},
        {"bbox": [5, 25, 40, 30], "attributes": {"occluded": False, "rotation": 90.0}},
        {"bbox": [10, 20, 30, 40], "attributes": {"rotation": "left"}},
        {"bbox": [10, 20, 40, 60], "bbox_mode": 0},
        {"bbox": ["10", "20", "30", "40"], "image_id": "0", "category_id": 7.0, "area": float("nan")},
        {"segmentation": TRIANGLE},
        {"bbox": [0, 0, 0, 0], "segmentation": TRIANGLE},
        {"bbox": None, "segmentation": RLE},
    ],
    ids=str,
)
def test_annotations_as_tools_write_them(row, tmp_path):
    placeholder = {"bbox": [], "category_id": None}
    dataset = load_dataset(write_annotations(tmp_path, row, placeholder))
    assert convert_to_scene(dataset) == {"a": [("car", 10, 20, 40, 60)]}


def test_the_ignore_flag_makes_a_crowd(tmp_path):
    dataset = load_dataset(write_annotations(tmp_path, {"bbox": [1, 1, 9, 9]}, {"bbox": [9, 9, 9, 9], "ignore": 1}))
    assert dataset.objects["crowd"].tolist() == [False, True]
    assert '"ignore": 1' in dataset.notes[0]


def test_corners_in_bbox_are_refused(tmp_path):
    with pytest.raises(UserError, match="seem to be corners"):
        load_dataset(write_annotations(tmp_path, *({"bbox": [x, 9, x + 10, 30]} for x in range(0, 90, 15))))


def test_convert_keeps_segmentations_and_empty_ones_are_no_masks(tmp_path):
    segmentations = [TRIANGLE, RLE, [[]], [[], []], None, [[1, 1, 5, 5]], {"size": [], "counts": []}]
    rows = [{"bbox": [1, 1, 9, 9 + y], "area": 600, "segmentation": shape} for y, shape in enumerate(segmentations)]
    run_cli("convert", write_annotations(tmp_path, *rows), "--out", tmp_path / "out/converted.json")
    annotations = json.loads((tmp_path / "out/converted.json").read_text())["annotations"]
    assert [row["segmentation"] for row in annotations] == [TRIANGLE, RLE] + [[]] * 5
    assert annotations[0]["area"] == 600


@pytest.fixture
def predictions(tmp_path):
    """Detections on `project/photos`, in a directory that has other images of the same names."""
    for name in SCENE:
        writers.write_photo(tmp_path / f"project/photos/{name}.jpg")
        for directory in ("project/out", "elsewhere/photos", "elsewhere/out/images"):
            decoy = writers.write_photo(tmp_path / f"{directory}/{name}.jpg")
            decoy.write_bytes(decoy.read_bytes() + bytes(500))
    dataset = load_dataset(str(tmp_path / "project/photos")).reindex_classes(["car"])
    write_coco(dataset, np.array([(0, 0, (1, 2, 30, 40), 0.9)], DETECTION), tmp_path / "project/out/found.json")
    return tmp_path / "project/out/found.json"


def test_our_output_reads_back_to_the_same_images_wherever_it_is(predictions, tmp_path):
    def find_root(file):
        return load_dataset(str(file)).root.relative_to(tmp_path).as_posix()

    copy = shutil.copy(predictions, tmp_path / "elsewhere/out")
    assert find_root(predictions) == find_root(copy) == "project/photos"
    (tmp_path / "project").rename(tmp_path / "moved")
    assert find_root(tmp_path / "moved/out/found.json") == "moved/photos"
    shutil.rmtree(tmp_path / "elsewhere/photos")
    with pytest.raises(UserError, match="no directory near the file has the same files"):
        find_root(copy)


def test_our_output_has_the_fields_that_cvat_requires(predictions):
    content = json.loads(predictions.read_text())
    assert (content["images"][0]["id"], content["images"][0]["file_name"]) == (1, "a.jpg")
    [row] = content["annotations"]
    assert (row["id"], row["category_id"], row["iscrowd"], row["segmentation"]) == (1, 1, 0, [])
