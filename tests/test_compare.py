import csv
import json

import pytest

from dafrcnn_ext import UserError
from dafrcnn_ext.report.experiments import group_runs, read_run
from dafrcnn_ext.runs.directory import read_saved_config
from dafrcnn_ext.workflows.compare import compare

from .conftest import MICRO_ARGUMENTS, run_cli


@pytest.fixture
def arguments(pair, tmp_path):
    data = ["--source", pair / "clear/train.json", "--target", pair / "fog/train", "--eval", pair / "fog/test.json"]
    return ["compare", *data, "--preset", "cpu", "--out", tmp_path]


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_compare_resumes_adds_seeds_and_refuses_other_settings(arguments, pair, tmp_path):
    arguments += ["--method", "sw"]
    run_cli(*arguments, "--seeds", 1, *MICRO_ARGUMENTS)
    modified = (tmp_path / "sw/seed0/model_final.pth").stat().st_mtime_ns
    output = run_cli(*arguments, "--seeds", 2, "--eval", pair / "clear/test.json", *MICRO_ARGUMENTS).stdout
    assert (tmp_path / "sw/seed0/model_final.pth").stat().st_mtime_ns == modified
    assert [(row["Test set"], row["Method"], row["Seeds"]) for row in read_csv(tmp_path / "table.csv")] == [
        (test_set, method, "2") for test_set in ("fog/test.json", "clear/test.json") for method in ("source-only", "sw")
    ]
    for text in (output, (tmp_path / "table.md").read_text(), (tmp_path / "table.tex").read_text()):
        assert "clear/test.json" in text
    experiments = group_runs(list(map(read_run, sorted(tmp_path.glob("*/seed*"), reverse=True))))
    assert [(each.name, len(each.runs)) for each in experiments] == [("source-only", 2), ("sw", 2)]
    assert "MAX_ITER" in run_cli(*arguments, *MICRO_ARGUMENTS, "SOLVER.MAX_ITER", 9, status=2).stderr

    (tmp_path / "table.tex").write_text("edited")
    assert "table.tex" in run_cli(*arguments, "--seeds", 3, *MICRO_ARGUMENTS, status=2).stderr
    assert (tmp_path / "table.tex").read_text() == "edited"
    assert not (tmp_path / "source-only/seed2").exists()


def test_a_config_file_goes_on_top_of_auto_unless_a_method_is_named(arguments, pair, tmp_path):
    for name in ("=2+2", "plain"):
        (tmp_path / f"{name}.yaml").write_text("DA: {ICR: {ENABLED: true}}")
    methods = ["--method", tmp_path / "=2+2.yaml", "--method", f"source-only+{tmp_path / 'plain.yaml'}"]
    options = ["--oracle", pair / "fog/train.json", "--seeds", 1, "--json"]
    rows = json.loads(run_cli(*arguments, *methods, *options, *MICRO_ARGUMENTS).stdout)["rows"]
    configs = {row["Method"]: read_saved_config(tmp_path / row["Method"] / "seed0") for row in rows}
    assert {name: (cfg.TEACHER.ENABLED, cfg.DA.ICR.ENABLED) for name, cfg in configs.items()} == {
        "source-only": (False, False),
        "=2+2": (True, True),
        "plain": (False, True),
        "oracle": (False, False),
    }
    assert list(configs["oracle"].DATASETS.TRAIN) == [str(pair / "fog/train.json")]
    assert read_csv(tmp_path / "table.csv")[1]["Method"] == "'=2+2"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["auto", "magic"]}, "no method"),
        ({"methods": "a/mine.yaml,b/mine.yaml"}, "taken or reserved"),
        ({"overrides": {"SEED": 1}}, "--seeds"),
        ({"overrides": {"DATASETS.TRAIN": "other"}}, "--source"),
        ({"seeds": 0}, "got 0"),
        ({"class_map": {"dsic": "square"}}, "dsic"),
        ({"oracle": "fog/test.json"}, "trained on"),
    ],
)
def test_mistakes_are_refused_before_any_training(pair, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(pair)
    with pytest.raises(UserError, match=message):
        compare("clear/train.json", "fog/train", test="fog/test.json", out=tmp_path, preset="cpu", **options)
    assert list(tmp_path.iterdir()) == []
