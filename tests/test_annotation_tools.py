"""The shapes and workflows of LabelMe, Label Studio and CVAT."""

import base64
import json

import cv2
import numpy as np
import pytest
from pycocotools import mask as mask_utils

from dafrcnn_ext.data import load_dataset
from dafrcnn_ext.data.formats.splits import TESTING_SPLITS

from . import writers
from .writers import convert_to_scene, make_label_studio_result, write_file

CAR = {"a": [("car", 10, 20, 40, 50)]}
SQUARE_PNG = base64.b64encode(cv2.imencode(".png", np.full((30, 30), 255, np.uint8))[1]).decode()


def read_labelme(root, *shapes):
    writers.write_photo(root / "a.jpg")
    content = {"shapes": [{"label": "car"} | shape for shape in shapes], "imagePath": "..\\old\\a.jpg"}
    write_file(root / "renamed.json", content | {"imageWidth": writers.WIDTH, "imageHeight": writers.HEIGHT})
    return load_dataset(str(root))


def read_label_studio(root, **annotations_by_image):
    tasks = []
    for name, annotations in annotations_by_image.items():
        writers.write_photo(root / f"{name}.jpg")
        predictions = [{"result": [make_label_studio_result("bus", 1, 1, 9, 9)]}]
        data = {"note": "http://[", "photo": f"s3://bucket/{name}.jpg"}
        tasks.append({"data": data, "annotations": annotations, "predictions": predictions})
    write_file(root / "export.json", tasks)
    return load_dataset(str(root))


def read_cvat(root, shapes):
    writers.write_photo(root / "images/a.jpg")
    write_file(root / "annotations.xml", writers.format_cvat_xml([('name="a.jpg"', shapes)]))
    return load_dataset(str(root))


@pytest.mark.parametrize(
    "shapes",
    [
        [{"shape_type": "rectangle", "points": [[10, 20], [40, 20], [40, 50], [10, 50]]}],
        [{"points": [[10, 20], [40, 20], [25, 50]]}],
        [{"shape_type": "circle", "points": [[25, 35], [34, 47]]}],
        [{"shape_type": "mask", "points": [[10, 20], [39, 49]], "mask": SQUARE_PNG}],
        [
            {"shape_type": "polygon", "group_id": 0, "points": [[10, 20], [15, 20], [15, 30]]},
            {"shape_type": "polygon", "group_id": 0, "points": [[30, 40], [40, 40], [40, 50]]},
        ],
    ],
    ids=["four corners", "polygon", "circle", "mask", "two parts"],
)
def test_labelme_shapes(shapes, tmp_path):
    ignored = {"label": "__ignore__", "shape_type": "rectangle", "points": [[1, 2], [8, 9]]}
    dataset = read_labelme(tmp_path, *shapes, ignored, {"shape_type": "point", "points": [[5, 5]]})
    assert convert_to_scene(dataset) == CAR
    assert dataset[0]["ignored_boxes"] == [[1, 2, 8, 9]]
    assert dataset.has_all_masks() == (shapes[0].get("shape_type") != "rectangle")
    assert "left out: 1 point" in dataset.notes[0]


@pytest.mark.parametrize(
    "results",
    [
        [make_label_studio_result("car", 40, 20, 70, 50, rotation=90)],
        [{"value": {"points": [[125 / 12, 31.25], [125 / 3, 31.25], [25, 78.125]], "polygonlabels": ["car"]}}],
        [{"value": {"x": 625 / 24, "y": 54.6875, "radiusX": 15.625, "radiusY": 23.4375, "ellipselabels": ["car"]}}],
        [
            make_label_studio_result("", 10, 20, 40, 50, rectanglelabels=None) | {"id": "r"},
            {"id": "r", "value": {"labels": ["car"]}},
            {"id": "s", "value": {"choices": ["sunny"]}},
            {"type": "relation", "from_id": "r", "to_id": "s"},
        ],
    ],
    ids=["rotated", "polygon", "ellipse", "separate label"],
)
def test_label_studio_regions(results, tmp_path):
    assert convert_to_scene(read_label_studio(tmp_path, a=[{"result": results}])) == CAR


def test_label_studio_reads_one_annotation_of_each_finished_task(tmp_path):
    right = {"result": [make_label_studio_result(*CAR["a"][0])]}
    wrong = {"result": [make_label_studio_result("bus", 1, 1, 9, 9)], "updated_at": "2024-01-01"}
    dataset = read_label_studio(
        tmp_path,
        a=[right | {"updated_at": "2025-01-01"}, wrong],
        b=[right | {"ground_truth": True}, wrong],
        empty=[{"result": []}],
        skipped=[wrong | {"was_cancelled": True}],
        unseen=[],
    )
    assert convert_to_scene(dataset) == CAR | {"b": CAR["a"], "empty": []}
    assert "2 tasks have no annotation and were left out: skipped.jpg, unseen.jpg" in dataset.notes[0]


@pytest.mark.parametrize(
    "shapes",
    [
        '<box label="car" xtl="10" ytl="20" xbr="40" ybr="50" rotation="270.0"/>',
        '<ellipse label="car" cx="25" cy="35" rx="15" ry="15"/>',
        '<polygon label="car" points="10,20;15,20;15,30" group_id="1"/>'
        '<polygon label="car" points="30,40;40,40;40,50" group_id="1"/>',
    ],
    ids=["rotated", "ellipse", "two parts"],
)
def test_cvat_shapes(shapes, tmp_path):
    dataset = read_cvat(tmp_path, shapes + '<tag label="bus"/><polyline label="bus" points="1,1;9,9"/>')
    assert convert_to_scene(dataset) == CAR
    assert dataset.classes == tuple(writers.NAMES)


def test_a_cvat_mask_keeps_its_pixels(tmp_path):
    dataset = read_cvat(tmp_path, '<mask label="car" rle="1, 3, 2" left="10" top="20" width="3" height="2"/>')
    [annotation] = json.loads(json.dumps(dataset[0]["annotations"]))
    assert annotation["bbox"] == [10, 20, 13, 22]
    assert mask_utils.decode(annotation["segmentation"])[20:22, 10:13].tolist() == [[0, 1, 1], [1, 0, 0]]


def test_a_cvat_projects_subsets_are_splits(tmp_path):
    images = []
    for subset, right in (("Train", 30), ("Validation", 40)):
        writers.write_photo(tmp_path / f"images/{subset}/a.jpg")
        box = f'<box label="car" xtl="10" ytl="20" xbr="{right}" ybr="50"/>'
        images.append((f'name="a.jpg" subset="{subset}"', box))
    write_file(tmp_path / "annotations.xml", writers.format_cvat_xml(images))
    dataset = load_dataset(str(tmp_path), prefer=TESTING_SPLITS)
    assert (dataset.root.name, convert_to_scene(dataset)) == ("Validation", CAR)
