import pytest

from dafrcnn_ext import UserError
from dafrcnn_ext.data import load_dataset
from dafrcnn_ext.data.formats.splits import TESTING_SPLITS, TRAINING_SPLITS

from . import writers
from .writers import NAMES, SCENE, convert_to_scene, sort_scene, write_file

A = {"a": SCENE["a"]}
B = {"b": SCENE["b"]}
BOX = "1 0.25 0.5 0.25 0.5"


def read_scene(spec, prefer=()):
    return convert_to_scene(load_dataset(str(spec), prefer=prefer))


def write_rows(root, text):
    writers.write_ultralytics(root, {"a": []})
    write_file(root / "labels/train/a.txt", text)
    return root


@pytest.mark.parametrize("train", ["old/images", "."])
def test_a_directorys_own_class_names_override_a_parents(train, tmp_path):
    writers.write_yolo_files(tmp_path, A, "new/batch", "new/batch")
    write_file(tmp_path / "new/batch/classes.txt", "\n".join(NAMES))
    write_file(tmp_path / "data.yaml", f"train: {train}\nnames: {NAMES[::-1]}")
    assert read_scene(tmp_path / "new/batch") == sort_scene(A)


def test_another_projects_class_names_are_not_borrowed(tmp_path):
    writers.write_ultralytics(tmp_path, B)
    writers.write_yolo_files(tmp_path, A, "images/test", "labels/test")
    assert read_scene(tmp_path / "images/test") == sort_scene(A)
    writers.write_yolo_files(tmp_path, A, "other", "other")
    with pytest.raises(UserError, match="have no class names"):
        read_scene(tmp_path / "other")


@pytest.mark.parametrize(
    ("base", "expected"),
    [("{root}/there", B), ("../there", B), ("/gone/here/data", {"c": []}), ("/gone/here", A), ("here", A), (".", A)],
)
def test_path_names_the_base_directory_where_it_exists(base, expected, tmp_path):
    for directory, scene in (("here", A), ("there", B), ("here/data", {"c": []})):
        writers.write_yolo_files(tmp_path / directory, scene, "images/val", "labels/val")
    settings = f"path: {base.format(root=tmp_path)}\nval: images/val\ntest:\nnames: {NAMES}"
    assert read_scene(write_file(tmp_path / "here/fog.yaml", settings)) == sort_scene(expected)


@pytest.mark.parametrize("train", ["images", "images/train", "/missing/site_a/images"])
def test_a_missing_split_does_not_resolve_to_another_splits_images(train, tmp_path):
    writers.write_ultralytics(tmp_path, A)
    write_file(tmp_path / "data.yaml", f"train: {train}\nval: /missing/site_b/images\nnames: {NAMES}")
    with pytest.raises(UserError, match="which does not exist"):
        read_scene(tmp_path, TESTING_SPLITS)


def test_cvats_subsets_are_splits(tmp_path):
    for subset, scene in (("Train", A), ("Validation", B)):
        writers.write_yolo_files(tmp_path, scene, f"obj_{subset}_data", f"obj_{subset}_data")
        write_file(tmp_path / f"{subset}.txt", f"data/obj_{subset}_data/{min(scene)}.jpg")
    write_file(tmp_path / "obj.names", "\n".join(NAMES))
    write_file(
        tmp_path / "obj.data", "Train = data/Train.txt\nValidation = data/Validation.txt\nnames = data/obj.names"
    )
    assert read_scene(tmp_path, TRAINING_SPLITS) == sort_scene(A)
    assert read_scene(tmp_path, TESTING_SPLITS) == read_scene(f"{tmp_path}:val") == B


@pytest.mark.parametrize("extra", ["0.9", "7", "0.9 1", "0.9 12", "0.2 0.4 2", "0.2 0.4 2 0 0 0"])
def test_confidences_track_ids_and_keypoints_follow_a_box(extra, tmp_path):
    assert read_scene(write_rows(tmp_path, f"{BOX} {extra}")) == {"a": [("car", 12, 16, 36, 48)]}


@pytest.mark.parametrize("extra", ["0.9 0.8", "0.2 0.4 0.3 0.6"])
def test_rows_that_may_be_boxes_or_polygons_are_refused_until_told(extra, tmp_path):
    write_rows(tmp_path, f"{BOX} {extra}")
    with pytest.raises(UserError, match="a box with extra columns or a polygon"):
        read_scene(tmp_path)
    assert read_scene(f"{tmp_path}:rows=box") == {"a": [("car", 12, 16, 36, 48)]}
    assert load_dataset(f"{tmp_path}:rows=polygon").has_all_masks()


def test_polygons_keep_their_vertices_in_pixels(tmp_path):
    dataset = load_dataset(str(write_rows(tmp_path, "1 0.5 0.5 0.25 0.25 0.75 0.25\n0 0.25 0 0.5 0 0.5 0.5 0.25 0.5")))
    assert [row["segmentation"] for row in dataset[0]["annotations"]] == [
        [[48, 32, 24, 16, 72, 16]],
        [[24, 0, 48, 0, 48, 32, 24, 32]],
    ]


def test_mostly_unlabelled_images_are_refused_until_told(tmp_path):
    writers.write_ultralytics(tmp_path, SCENE)
    (tmp_path / "labels/train/c.txt").unlink()
    assert read_scene(tmp_path) == sort_scene(SCENE)
    (tmp_path / "labels/train/b.txt").unlink()
    with pytest.raises(UserError, match="2 of 3 images have no label file"):
        read_scene(tmp_path)
    assert list(read_scene(f"{tmp_path}:unlabelled=skip")) == ["a"]
    assert list(read_scene(f"{tmp_path}:unlabelled=empty")) == ["a", "b", "c"]


def test_listed_classes_that_differ_by_case_stay_separate(tmp_path):
    write_rows(tmp_path, f"{BOX}\n0 0.5 0.5 1 1\n2 0.5 0.5 1 1\n3 0.5 0.5 1 1")
    write_file(tmp_path / "data.yaml", "train: images/train\nnames: [K, k, CO, Co]")
    dataset = load_dataset(str(tmp_path))
    assert dataset.count_boxes_by_class() == {"K": 1, "k": 1, "CO": 1, "Co": 1}
    assert dataset.class_ids == {0: "K", 1: "k", 2: "CO", 3: "Co"}
