import pytest
import torch
from detectron2.config import get_cfg

from dafrcnn_ext import UserError, add_da_config, load_config
from dafrcnn_ext.config import check_config, compose_config, method_file, preset_file
from dafrcnn_ext.config.loading import CONFIGS

from .conftest import build_tiny_config


@pytest.mark.parametrize(
    ("method", "parts"),
    [
        ("source-only", ""),
        ("da-faster", "IMAGE INSTANCE CONSISTENCY"),
        ("da-faster-icr", "IMAGE INSTANCE CONSISTENCY ICR"),
        ("da-faster-icr-ccr", "IMAGE INSTANCE CONSISTENCY ICR CCR"),
        ("sw", "LOCAL GLOBAL"),
        ("sw-instance", "LOCAL GLOBAL INSTANCE"),
        ("sw-icr", "LOCAL GLOBAL ICR"),
        ("sw-icr-instance", "LOCAL GLOBAL ICR INSTANCE"),
        ("sw-icr-ccr", "LOCAL GLOBAL ICR INSTANCE CCR"),
    ],
)
def test_a_method_only_sets_its_switches(method, parts):
    switches = {f"DA.{part}.ENABLED": True for part in parts.split()}
    assert build_tiny_config(method) == build_tiny_config("source-only", settings=switches)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"DA.CCR.ENABLED": True, "DA.INSTANCE.ENABLED": True}, "CCR needs DA.ICR"),
        ({"DA.CCR.ENABLED": True, "DA.ICR.ENABLED": True}, "CCR needs DA.INSTANCE"),
        ({"DA.CONSISTENCY.ENABLED": True, "DA.IMAGE.ENABLED": True}, "CONSISTENCY needs"),
        ({"DA.LOCAL.ENABLED": True, "MODEL.META_ARCHITECTURE": "GeneralizedRCNN"}, "would ignore"),
        ({"DA.LOCAL.REVERSAL": -1}, "negative"),
        ({"MODEL.PRECISION": "float16"}, "needs a GPU"),
        ({"MODEL.DEVICE": "gpu"}, "MODEL.DEVICE"),
        ({"MODEL.KEYPOINT_ON": True}, "not supported"),
        ({"SOLVER.OPTIMIZER": "Lion"}, "SGD, AdamW, Muon"),
        ({"MODEL.FPN.NORM": "GN", "MODEL.FPN.OUT_CHANNELS": 48}, "multiple of 32; got 48"),
        ({"SOLVER.MAX_ITER": 0}, "at least 1"),
        ({"INPUT.FSDR.RINGS": [[60, 64]]}, "from 0 to 63"),
        ({"INPUT.FSDR.RINGS": [0, 1]}, "pairs"),
        ({"INPUT.FSDR.PROBABILITY": 2}, "from 0 to 1"),
        ({"INPUT.FSDR.LEARN_RINGS": True}, "needs INPUT.FSDR.ENABLED"),
    ],
)
def test_invalid_settings_are_refused_with_its_reason(settings, reason):
    with pytest.raises(UserError, match=reason):
        check_config(build_tiny_config(settings=settings))


def load_schedule(*files, overrides=()):
    solver = load_config(*files, overrides=overrides).SOLVER
    return solver.MAX_ITER, solver.STEPS, solver.WARMUP_ITERS


def test_the_schedule_follows_max_iter(tmp_path):
    assert load_schedule(preset_file("vgg16")) == (70000, (50000,), 0)
    assert load_schedule(preset_file("vgg16"), overrides=["SOLVER.MAX_ITER", "700"]) == (700, (500,), 0)
    assert load_schedule(preset_file("cpu"), overrides=["SOLVER.MAX_ITER", "1500"]) == (1500, (), 100)
    (tmp_path / "mine.yaml").write_text(f"_BASE_: {preset_file('vgg16')}\nSOLVER: {{MAX_ITER: 7000}}")
    assert load_schedule(tmp_path / "mine.yaml") == (7000, (5000,), 0)


def test_a_schedule_given_with_max_iter_is_kept():
    overrides = ["SOLVER.MAX_ITER", "700", "SOLVER.STEPS", "(100, 200)", "SOLVER.WARMUP_ITERS", "7"]
    assert load_schedule(preset_file("vgg16"), overrides=overrides) == (700, (100, 200), 7)


def test_values_are_read_as_people_type_them():
    typed = ["SOLVER.BASE_LR", "1", "DA.RAMP", "1e-1", "DA.ICR.ENABLED", "true", "OUTPUT_DIR", "2024"]
    cfg = load_config(overrides=[*typed, "INPUT.MIN_SIZE_TRAIN", "320", "DATASETS.TRAIN", "a b.json"])
    assert (cfg.SOLVER.BASE_LR, cfg.DA.RAMP, cfg.DA.ICR.ENABLED, cfg.OUTPUT_DIR) == (1.0, 0.1, True, "2024")
    assert (cfg.INPUT.MIN_SIZE_TRAIN, cfg.DATASETS.TRAIN) == ((320,), ("a b.json",))
    assert load_config(overrides=["DATASETS.TRAIN", "2024"]).DATASETS.TRAIN == ("2024",)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["SOLVER.MAXITER", "5"], "Did you mean SOLVER.MAX_ITER"),
        (["SOLVER.MAX_ITER.X", "5"], "Unknown config key"),
        (["SOLVER.MAX_ITER", "many"], "takes a value like"),
        (["SOLVER.MAX_ITER"], "KEY VALUE pairs"),
    ],
)
def test_bad_overrides_are_named(overrides, reason):
    with pytest.raises(UserError, match=reason):
        load_config(overrides=overrides)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("MODEL: [", "not valid YAML"),
        ("- 1", "KEY: VALUE"),
        ("_BASE_: bad.yaml", "its own _BASE_"),
        ("_BASE_: other.yaml", "other.yaml does not exist"),
        ("SEED: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_bad_files_are_named(text, reason, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=reason):
        load_config(tmp_path / "bad.yaml")


def test_an_unknown_method_lists_the_known_ones():
    with pytest.raises(UserError, match="sw-icr-ccr"):
        method_file("sw-ccr")


@pytest.mark.parametrize(("available", "device", "preset"), [(True, "cuda", "gpu"), (False, "cpu", "cpu")])
def test_the_device_is_found_and_chooses_the_preset(available, device, preset, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
    assert device == load_config(preset_file("r50-fpn")).MODEL.DEVICE
    cfg = compose_config(None, "auto", [], [])
    assert (preset, True) == (cfg.PRESET, cfg.FIT.STEPS)


def test_every_config_file_merges_with_detectron2s_own_functions():
    files = sorted(CONFIGS.glob("**/*.yaml"))
    assert len(files) > 80
    for file in files:
        cfg = get_cfg()
        add_da_config(cfg)
        cfg.merge_from_file(str(file))
        assert cfg.DA == load_config(file).DA, file
