import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dafrcnn_ext import UserError, evaluate, predict
from dafrcnn_ext.analysis.detection_errors import classify_detections, compute_confusion_matrix, select_worst_errors
from dafrcnn_ext.analysis.error_analysis import analyse_errors, compute_threshold_curves
from dafrcnn_ext.data import Dataset
from dafrcnn_ext.data.dataset import OBJECT
from dafrcnn_ext.evaluation import DETECTION
from dafrcnn_ext.runs.directory import read_saved_results
from dafrcnn_ext.workflows.train import train

from .conftest import MICRO, run_cli

BOX = [0, 0, 10, 10]


def make_dataset(labels, classes=("a", "b"), files=None):
    """One image for each of `labels`, with one object of that class at BOX."""
    count = len(labels)
    objects = np.zeros(count, OBJECT)
    objects["image"] = np.arange(count)
    objects["label"] = labels
    objects["box"] = BOX
    return Dataset("", "coco", Path(), files or ["a"] * count, range(count), np.full((count, 2), 50), classes, objects)


def make_detections(*rows):
    """From (image, label, score) rows, each at BOX."""
    return np.array([(image, label, BOX, score) for image, label, score in rows], DETECTION)


def test_outcomes_and_the_confusion_matrix():
    dataset = make_dataset([0, 0, 1, 1, 1])
    dataset.objects["difficult"][4] = True
    outcomes = classify_detections(
        dataset, make_detections((0, 0, 0.9), (0, 0, 0.8), (1, 1, 0.7), (2, 1, 0.6), (4, 1, 1))
    )
    assert [rows["image"].tolist() for rows in outcomes] == [[0, 2], [0, 1], [1, 3]]
    assert compute_confusion_matrix(dataset, outcomes).tolist() == [[1, 1, 0], [0, 1, 1], [1, 0, 0]]


def test_the_worst_errors_cover_the_classes():
    dataset = make_dataset([0, 0, 0, 1])
    dataset.objects["box"][1] = [0, 0, 30, 30]
    outcomes = classify_detections(dataset, make_detections((0, 1, 0.9), (2, 1, 0.95), (3, 0, 0.6)))
    assert [rows["image"].tolist() for rows in select_worst_errors(outcomes, 2)] == [[2, 3], [1, 3]]


def test_thresholds_for_each_goal():
    # By falling score: hit, hit, false alarm, a hit and a false alarm that tie, false alarm. One object is missed.
    detections = make_detections((0, 0, 0.9), (1, 0, 0.8), (1, 0, 0.6), (2, 0, 0.4), (2, 0, 0.4), (2, 0, 0.2))
    curve = compute_threshold_curves(make_dataset([0] * 4), detections)["a"]
    assert curve.find_precision_threshold(0.7) == pytest.approx(0.7)
    assert curve.find_precision_threshold(0.6) == pytest.approx(0.3)
    assert curve.find_recall_threshold(0.25) == pytest.approx(0.85)
    assert curve.find_recall_threshold(1) == pytest.approx(0.3)
    assert curve.find_f1_threshold() == pytest.approx(0.7)
    assert list(curve.get_operating_point(0.4).values()) == [0.4, 0.6, 0.75, 2 / 3, 3, 2, 1]
    assert list(curve.get_operating_point(1).values()) == [1, None, 0, 0, 0, 0, 4]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 1), st.integers(1, 9).map(lambda n: n / 10)), max_size=20))
def test_operating_points_agree_with_the_confusion_matrix(rows):
    analysis = analyse_errors(make_dataset([0, 0, 0, 1, 1, 1]), make_detections(*rows), "voc07", {"a": 0.3})
    matrix = analysis.confusion_matrix
    for label, point in enumerate(analysis.operating_points.values()):
        assert matrix[label, label] == point["true_positives"]
        assert matrix[:, label].sum() == point["true_positives"] + point["false_positives"]
        assert matrix[label].sum() == 3


def test_each_subdirectory_is_scored():
    dataset = make_dataset([0] * 3, files=["x/north/1/a.png", "x/south/a.png", "x/north/2/a.png"])
    scores = analyse_errors(dataset, make_detections((0, 0, 0.9), (2, 0, 0.9)), "coco").subdirectories
    assert {name: (each["image_count"], round(each["AP50"])) for name, each in scores.items()} == {
        "north": (2, 100),
        "south": (1, 0),
    }


def test_a_run_is_scored_on_a_list_of_paths(finished_run, pair):
    paths = [pair / "clear/test.json", pair / "fog/test.json"]
    results = evaluate(finished_run, paths, overrides={"MODEL.DEVICE": "cpu"})
    assert list(results["datasets"]) == list(map(str, paths))
    assert results["AP50"] == pytest.approx(read_saved_results(finished_run)["AP50"])
    assert results["per_class"] == results["datasets"][str(paths[0])]["per_class"]
    assert "thresholds" not in results


def test_a_mask_rcnn_reports_mask_ap(run_config, pair, tmp_path):
    for split in ("train", "test"):
        coco = json.loads((pair / f"clear/{split}.json").read_text())
        for row in coco["annotations"]:
            x, y, width, height = row["bbox"]
            row["segmentation"] = [[x, y, x + width, y, x, y + height]]
        (tmp_path / f"{split}.json").write_text(json.dumps(coco))
        shutil.copytree(pair / "clear" / split, tmp_path / split)
    settings = {"MODEL.MASK_ON": True, "MODEL.ROI_MASK_HEAD.CONV_DIM": 4, "SOLVER.MAX_ITER": 1}
    train(run_config("source-only", settings=MICRO | settings | {"DATASETS.TRAIN": [str(tmp_path / "train.json")]}))
    assert set(evaluate(tmp_path / "run", tmp_path / "test.json")["segm"]["per_class"]) == {
        "disc",
        "square",
        "triangle",
    }
    assert "segm" not in evaluate(tmp_path / "run", pair / "fog/test.json")


def test_a_renamed_copy_of_a_training_image_is_refused(finished_run, pair, tmp_path):
    shutil.copy(pair / "clear/test.json", tmp_path)
    shutil.copytree(pair / "clear/test", tmp_path / "test")
    shutil.copy(pair / "clear/train/0007.png", tmp_path / "test/0002.png")
    for command in (["eval", finished_run], ["report", finished_run, "--out", tmp_path / "page.html", "--eval"]):
        assert "train/0007.png" in run_cli(*command, tmp_path / "test.json", status=2).stderr


def test_a_misspelt_class_map_is_refused(finished_run, pair):
    with pytest.raises(UserError, match="Did you mean square"):
        evaluate(finished_run, pair / "fog/test.json", class_map={"sqaure": "disc"})


def test_found_thresholds_give_predict_the_reported_counts(finished_run, pair, tmp_path):
    dataset = pair / "clear/test.json"
    out = tmp_path / "thresholds.json"
    results = json.loads(run_cli("eval", finished_run, dataset, "--recall", 1, "--out", out, "--json").stdout)
    assert json.loads(out.read_text()) == results["thresholds"]
    predictions = predict(finished_run, dataset, thresholds=out)
    expected = [point["true_positives"] + point["false_positives"] for point in results["operating_points"].values()]
    assert np.bincount(predictions.detections["label"], minlength=3).tolist() == expected
    assert sum(expected) > 0
    out.write_text('{"disc": 0.2}')
    assert "modified" in run_cli("eval", finished_run, dataset, "--best-f1", "--out", out, status=2).stderr


@pytest.fixture
def saved(pair, tmp_path, monkeypatch):
    """In the working directory, a COCO dataset with ids of its own, and noisy results for it. Returns their AP50."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pair / "fog/test", "test")
    coco = json.loads((pair / "fog/test.json").read_text()) | {"info": {}}
    for image in coco["images"]:
        image["id"] = 5 - image["id"]
    for category in coco["categories"]:
        category["id"] *= 10
    generator = np.random.default_rng(0)
    results = []
    for row in coco["annotations"]:
        row |= {"image_id": 5 - row["image_id"], "category_id": 10 * row["category_id"]}
        for _ in range(2):
            box = (row["bbox"] + generator.uniform(-3, 3, 4)).tolist()
            results.append(
                {key: row[key] for key in ("image_id", "category_id")} | {"bbox": box, "score": generator.random()}
            )
    Path("test.json").write_text(json.dumps(coco))
    Path("results.json").write_text(json.dumps(results))
    Path("scored.json").write_text(json.dumps(coco | {"annotations": results}))
    Path("yolo/labels").mkdir(parents=True)
    for row in results:
        x, y, width, height = np.array(row["bbox"]) / 64
        with Path(f"yolo/labels/{5 - row['image_id']:04}.txt").open("a") as file:
            print(3 - row["category_id"] // 10, x + width / 2, y + height / 2, width, height, row["score"], file=file)
    ultralytics = [
        row
        | {
            "image_id": 5 - row["image_id"],
            "file_name": f"{5 - row['image_id']:04}.png",
            "category_id": row["category_id"] // 10,
        }
        for row in results
    ]
    Path("ultralytics.json").write_text(json.dumps(ultralytics))
    truth = COCO("test.json")
    reference = COCOeval(truth, truth.loadRes("results.json"), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0.1 < reference.stats[1] < 0.95
    return 100 * reference.stats[1]


@pytest.mark.parametrize(
    ("path", "classes"),
    [
        ("results.json", ""),
        ("scored.json", ""),
        ("ultralytics.json", "disc,square,triangle"),
        ("yolo", "triangle,square,disc"),
    ],
)
def test_saved_predictions_score_as_in_pycocotools(saved, path, classes):
    assert evaluate(path, "test.json", classes=classes)["AP50"] == pytest.approx(saved)


def test_a_class_map_renames_saved_predictions_too(saved):
    results = evaluate("yolo", "test.json", classes="triangle,square,circle", class_map={"circle": "disc"})
    assert results["AP50"] == pytest.approx(saved)
    assert set(evaluate("results.json", "test.json", class_map={"disc": None})["per_class"]) == {"square", "triangle"}


def test_the_command_prints_operating_points_and_writes_a_page(saved):
    output = run_cli("eval", "results.json", "test.json", "--report", "page.html").stdout
    assert f"AP50 {saved:.1f}" in output
    assert "False alarms" in output
    assert all(
        text in Path("page.html").read_text() for text in ("Confusion matrix", "false alarms</h4>", "misses</h4>")
    )


RESULT = {"image_id": 1, "category_id": 10, "bbox": BOX, "score": 0.5}


@pytest.mark.parametrize(
    ("file", "content", "classes", "message"),
    [
        ("bad.json", json.dumps([RESULT | {"image_id": 99}]), "", "image_id 99"),
        ("bad.json", json.dumps([RESULT | {"category_id": 0}]), "", "class id 0"),
        ("bad.json", json.dumps([RESULT | {"score": 87}]), "", "score 87"),
        ("bad.json", json.dumps([{"image_id": 1, "category_id": 10, "bbox": BOX}]), "", "score"),
        ("bad.json", '{"images": [], "categories": [], "annotations": []}', "", "no entry"),
        ("bad/0001.txt", "0 0.5 0.5 0.1 0.1 0.9", "", "--classes"),
        ("bad/0001.txt", "0 0.5 0.5 0.1 0.1", "disc", "save_conf"),
        ("bad/0001.txt", "0 30 30 10 10 0.9", "disc", "fractions"),
        ("bad/other.txt", "0 0.5 0.5 0.1 0.1 0.9", "disc", "other.txt"),
    ],
)
def test_ambiguous_or_malformed_predictions_are_refused(saved, file, content, classes, message):
    Path("bad").mkdir()
    Path(file).write_text(content)
    with pytest.raises(UserError, match=message):
        evaluate(Path(file).parts[0], "test.json", classes=classes)


def test_no_detections_score_zero(saved):
    Path("empty.json").write_text("[]")
    results = json.loads(run_cli("eval", "empty.json", "test.json", "--precision", 0.9, "--json").stdout)
    assert (results["AP50"], results["thresholds"]["disc"], results["operating_points"]["disc"]["precision"]) == (
        0,
        1,
        None,
    )


def test_the_output_of_predict_scores_as_the_run_does(finished_run, pair, tmp_path):
    predict(finished_run, pair / "clear/test", tmp_path / "found.json")
    expected = read_saved_results(finished_run)["AP50"]
    assert expected > 0
    assert evaluate(tmp_path / "found.json", pair / "clear/test.json")["AP50"] == pytest.approx(expected)
