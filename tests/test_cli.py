import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from pycocotools.coco import COCO

from dafrcnn_cli.common import print_json
from dafrcnn_ext.runs.directory import read_saved_config

from .conftest import MICRO_ARGUMENTS, TINY, flatten_overrides, run_cli

SETTINGS = flatten_overrides({key: value for key, value in TINY.items() if key != "SEED"})


def test_adapt_then_use_the_run_elsewhere_with_the_data_gone(pair, tmp_path, monkeypatch):
    shutil.copytree(pair, tmp_path / "données")
    monkeypatch.chdir(tmp_path)
    data = ["--source", "données/clear/train.json", "--target", "données/fog/train", "--eval", "données/fog/test.json"]
    result = run_cli("adapt", *data, "--preset", "cpu", "--seed", 3, "--out", "run", *SETTINGS)
    assert "AP50" in result.stdout
    assert "4/4" in result.stderr
    assert "self-training" in (tmp_path / "run/log.txt").read_text()
    assert (tmp_path / "run/report.html").is_file()
    shutil.rmtree(tmp_path / "données")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    scored = json.loads(run_cli("eval", moved, pair / "fog/test.json", "--json", "MODEL.DEVICE", "cpu").stdout)
    assert scored.items() >= json.loads((moved / "results.json").read_text()).items()


def test_eval_matches_classes_by_name(finished_run, pair, tmp_path):
    shutil.copytree(pair / "clear/test", tmp_path / "test")
    coco = json.loads((pair / "clear/test.json").read_text())
    for category in coco["categories"]:
        category |= {"id": 30 - 10 * category["id"], "name": f" {category['name'].upper()}"}
    for item in coco["annotations"]:
        item["category_id"] = 30 - 10 * item["category_id"]
    (tmp_path / "test.json").write_text(json.dumps(coco))
    for metric in ("coco", "voc07"):
        renumbered, original = (
            json.loads(run_cli("eval", finished_run, directory / "test.json", "--metric", metric, "--json").stdout)
            for directory in (tmp_path, pair / "clear")
        )
        assert renumbered == original
        assert (original["metric"], original["AP50"] > 0) == (metric, True)


def test_predict_writes_coco_in_the_images_own_pixels(finished_run, pair, tmp_path):
    images = tmp_path / "images"
    out = tmp_path / "out/found.json"
    (images / "deep").mkdir(parents=True)
    Image.open(pair / "clear/test/0001.png").resize((256, 128)).save(images / "deep/wide.JPG")
    for _ in range(2):
        run_cli("predict", finished_run, images, "--out", out, "--draw", images)
    coco = COCO(out)
    expected = {"id": 1, "file_name": "deep/wide.JPG", "width": 256, "height": 128}
    assert list(coco.imgs.values()) == [expected | {"file_size": (images / "deep/wide.JPG").stat().st_size}]
    assert [category["name"] for category in coco.cats.values()] == ["disc", "square", "triangle"]
    assert 128 < max(item["bbox"][0] + item["bbox"][2] for item in coco.anns.values()) <= 256.001
    assert all(0 < item["score"] <= 1 for item in coco.anns.values())
    assert Image.open(images / "deep/wide.JPG.boxes.jpg").size == (256, 128)


def test_predict_never_overwrites_labels(finished_run, pair, tmp_path):
    labels = shutil.copy(pair / "fog/test.json", tmp_path / "labels.json")
    assert "exists" in run_cli("predict", finished_run, pair / "fog/test", "--out", labels, status=2).stderr
    assert labels.read_bytes() == (pair / "fog/test.json").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("--source absent.json --target fog/train", "absent.json does not exist"),
        ("--source clear/train.json --target empty", "holds no images"),
        ("--source clear/train.json --target fog/train --eval absent.json", "absent.json does not exist"),
        ("--source clear/train.json --target fog/train --eval fog/test", "no labelled boxes"),
        ("--source clear/train --target fog/train", "no labelled boxes"),
        ("--source clear/train.json --method sw", "--target"),
        ("--target fog/train", "--source, or a trained detector"),
        ("--source clear/train.json --backbone no_such_net", "no_such_net"),
        ("--source clear/train.json --backbone resnet18 --weights run", "has its own backbone"),
        ("--source clear/train.json SOLVER.MAXITER 3", "Did you mean SOLVER.MAX_ITER"),
        ("--source clear/train.json MODEL.WEIGHTS absent.pth", "absent.pth do not exist"),
        ("--source clear/train.json --method fsdr INPUT.FSDR.REFERENCES empty", "holds no images"),
        ("--source clear/train.json INPUT.FSDR.REFERENCES fog/train", "needs INPUT.FSDR.ENABLED"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(arguments, reason, pair, tmp_path, monkeypatch):
    (pair / "empty").mkdir(exist_ok=True)
    monkeypatch.chdir(pair)
    result = run_cli("adapt", "--preset", "cpu", "--out", tmp_path / "run", *arguments.split(), status=2)
    assert reason in result.stderr
    assert (result.stderr.count("\n"), result.stdout) == (1, "")
    assert not list(tmp_path.glob("run/*.pth"))


def test_a_directory_that_is_no_run_is_named(pair):
    assert "not a run directory" in run_cli("eval", pair, pair / "fog/test.json", status=2).stderr


@pytest.mark.parametrize(("arguments", "status"), [("--help", 0), ("adapt --source a --out b --method magic", 2)])
def test_help_and_usage_errors_do_not_import_torch(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "dafrcnn_cli", *arguments.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "torch" in result.stderr) == (status, False)
    assert "sw-icr-ccr" in result.stderr if status else "adapt" in result.stdout


def test_the_demo_trains_both_models_and_says_what_its_data_is(tmp_path):
    output = run_cli("demo", "--out", tmp_path, *SETTINGS, "SOLVER.MAX_ITER", 2).stdout
    assert all(text in output for text in ("source-only", "auto", "synthetic", "dafrcnn adapt --source"))
    assert len(list(tmp_path.glob("*/*/results.json"))) == 2


def test_json_output_has_no_nan(capsys):
    print_json({"AP": float("nan"), "per_class": {"NaN": [float("inf"), 1.5]}})
    assert json.loads(capsys.readouterr().out) == {"AP": None, "per_class": {"NaN": [None, 1.5]}}


def test_a_second_value_of_a_single_valued_option_is_refused():
    assert "--out takes one value; got 2" in run_cli("adapt", "--out", "a", "--out", "b", status=2).stderr


def test_adapt_without_a_source_trains_the_weights_on_the_target(pair, tmp_path):
    common = ["--target", pair / "fog/train", "--no-report", "--json"]
    run_cli("adapt", "--source", pair / "clear/train.json", *common, "--out", tmp_path / "parent", *MICRO_ARGUMENTS)
    settings = ["FIT.STEP_RANGE", "[10,10]", "MODEL.DEVICE", "cpu", "TEACHER.THRESHOLD", 0.05]
    output = run_cli("adapt", "--weights", tmp_path / "parent", *common, "--out", tmp_path / "child", *settings).stdout
    assert json.loads(output).items() >= {"steps": 3, "self_trained": True}.items()
    parent, child = (read_saved_config(tmp_path / name) for name in ("parent", "child"))
    assert child.MODEL.CLASS_NAMES == ["disc", "square", "triangle"]
    assert child.SOLVER.BASE_LR == parent.SOLVER.BASE_LR / 2
    assert child.TEACHER.POSITIVE_RATIO < parent.TEACHER.POSITIVE_RATIO
