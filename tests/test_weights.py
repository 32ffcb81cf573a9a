import copy
import pickle
import re
import shutil

import pytest
import safetensors.torch
import timm
import torch
import yaml
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from torch.testing import assert_close

from dafrcnn_ext import UserError, predict
from dafrcnn_ext.checkpoint import DACheckpointer, load_detector, read_conventions, read_weights_classes
from dafrcnn_ext.data import read_image
from dafrcnn_ext.modeling import get_bottom_up
from dafrcnn_ext.runs import open_run
from dafrcnn_ext.workflows.train import train

from .conftest import MICRO, ROOT, are_weights_equal, build_tiny_config, read_saved_weights

RESNET18 = {
    "MODEL.BACKBONE.NAME": "build_short_resnet_fpn_backbone",
    "MODEL.RESNETS.DEPTH": 18,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 64,
    "MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4"],
}
RESNET50 = MICRO | {"MODEL.BACKBONE.NAME": "build_short_resnet_fpn_backbone"}
MSRA_CONVENTIONS = {
    "INPUT.FORMAT": "BGR",
    "MODEL.PIXEL_MEAN": [103.53, 116.28, 123.675],
    "MODEL.PIXEL_STD": [1.0, 1.0, 1.0],
    "MODEL.RESNETS.STRIDE_IN_1X1": True,
}
CLASSES = ["disc", "square", "triangle"]
SCORES = "roi_heads.box_predictor.cls_score.weight"
DELTAS = "roi_heads.box_predictor.bbox_pred.weight"


def build_detector(settings=RESNET50, preset="r18-fpn", method="source-only"):
    return build_model(build_tiny_config(method, preset, settings)).eval()


def get_timm_settings(name):
    return {"MODEL.BACKBONE.NAME": "build_timm_fpn_backbone", "MODEL.BACKBONE.TIMM_NAME": name}


@pytest.fixture
def fake_download(monkeypatch):
    """A function that gives timm's model `name` random pretrained weights, and returns that model."""
    create_model = timm.create_model
    models = {}

    def create_local_model(name, pretrained=False, **arguments):
        return models[name] if pretrained else create_model(name, **arguments)

    def add_model(name):
        models[name] = create_model(name, **({"mlp_ratio": 16 / 4096} if name == "vgg16" else {})).eval()
        if name == "vgg16":  # narrow fully connected layers, for speed
            models[name].pre_logits.fc2 = torch.nn.Conv2d(16, 16, 1)
        for module in models[name].modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                for tensor in (module.weight, module.bias, module.running_mean, module.running_var):
                    tensor.data.uniform_(0.2, 0.4)
        return models[name]

    monkeypatch.setattr(timm, "create_model", create_local_model)
    return add_model


@pytest.mark.parametrize(
    ("name", "preset", "settings"),
    [
        ("resnet18", "r18-fpn", RESNET18),
        ("resnet50", "r50-fpn", {}),
        ("resnet50", "r101-c4", {"MODEL.RESNETS.DEPTH": 50}),
        ("vgg16", "vgg16", {"MODEL.ROI_BOX_HEAD.FC_DIM": 16}),
    ],
)
def test_timm_weights_make_the_network_compute_what_timms_does(name, preset, settings, fake_download):
    original = fake_download(name)
    model = build_detector(settings, preset)
    stock_loaded = copy.deepcopy(model)
    DACheckpointer(model).load(f"timm://{name}")
    DetectionCheckpointer(stock_loaded).load(f"timm://{name}")
    assert are_weights_equal(model.state_dict(), stock_loaded.state_dict())

    images = torch.randn(1, 3, 224, 224)
    *_, actual = get_bottom_up(model.backbone)(images).values()
    if preset == "vgg16":
        actual = model.roi_heads.box_head(torch.max_pool2d(actual, 2))
        expected = original.forward_head(original.forward_features(images), pre_logits=True)
    elif preset == "r18-fpn":
        expected = original.forward_intermediates(images, indices=[3], intermediates_only=True)[0]
    else:
        actual = model.roi_heads.res5(actual) if preset == "r101-c4" else actual
        expected = original.forward_features(images)
    assert_close(actual, expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item())


@pytest.mark.parametrize("checkpointer_class", [DACheckpointer, DetectionCheckpointer])
@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_efficientnet", "test_vit"])
def test_timm_weights_fill_a_timm_backbone(name, checkpointer_class, fake_download):
    original = fake_download(name)
    model = build_detector(get_timm_settings(name))
    checkpointer_class(model).load(f"timm://{name}")
    images = torch.randn(1, 3, 160, 160)
    actual = get_bottom_up(model.backbone).extractor(images)[-1]
    feature_maps = original.forward_intermediates(images, intermediates_only=True)
    assert_close(actual, [feature_map for feature_map in feature_maps if feature_map.shape == actual.shape][-1])


def test_a_classifiers_safetensors_file_loads_as_its_name_does(fake_download, tmp_path):
    safetensors.torch.save_file(fake_download("resnet18").state_dict(), tmp_path / "model.safetensors")
    from_file = build_detector(RESNET18)
    from_name = copy.deepcopy(from_file)
    DACheckpointer(from_file).load(str(tmp_path / "model.safetensors"))
    DACheckpointer(from_name).load("timm://resnet18")
    assert are_weights_equal(from_file.state_dict(), from_name.state_dict())


@pytest.mark.parametrize(
    ("name", "settings", "key"),
    [
        ("resnet34", RESNET18, "res2.2.conv1"),
        ("convnext_atto_ols", get_timm_settings("convnext_atto"), "extractor.stem_0"),
        ("resnet34", get_timm_settings("resnet18"), "extractor.layer1.2"),
    ],
)
def test_timm_weights_of_another_architecture_are_refused(name, settings, key, fake_download):
    fake_download(name)
    with pytest.raises(UserError, match=f"do not fit.*{key}"):
        DACheckpointer(build_detector(settings)).load(f"timm://{name}")


@pytest.mark.parametrize("method", ["load", "load_trained"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"MODEL.RESNETS.DEPTH": 101}, "res4.10.*layers that it lacks"),
        ({"MODEL.ROI_BOX_HEAD.NUM_FC": 3}, "box_head.fc3.*layers that it lacks"),
        ({"MODEL.FPN.NORM": "GN", "MODEL.FPN.OUT_CHANNELS": 32}, "missing|shape"),
        ({"MODEL.ROI_BOX_HEAD.NUM_FC": 1}, "box_head.fc2.*missing"),
    ],
)
def test_a_detector_with_more_or_fewer_layers_is_refused(settings, message, method, tmp_path):
    base = RESNET50 | {"MODEL.RESNETS.OUT_FEATURES": ["res2", "res3", "res4"], "MODEL.FPN.OUT_CHANNELS": 32}
    torch.save(build_detector(base | settings).state_dict(), tmp_path / "other.pth")
    with pytest.raises(UserError, match=message):
        getattr(DACheckpointer(build_detector(base)), method)(str(tmp_path / "other.pth"))


def write_caffe2_backbone(file, settings, norm="bn"):
    """A ResNet with the key names of the model zoo's R-50.pkl. Returns its state dict."""
    weights = get_bottom_up(build_detector(RESNET50 | settings).backbone).state_dict()
    renames = {
        r"^stem.conv1.norm": "res_conv1_bn" if norm == "bn" else "conv1_gn",
        r"^stem.": "",
        r"\.conv([123])": lambda match: f"_branch2{'abc'[int(match[1]) - 1]}",
        r"\.shortcut": "_branch1",
        r"\.norm": f"_{norm}",
        r"(?<=n)\.weight": "_s",
        r"\.weight": "_w",
        r"\.bias": "_b",
        r"\.": "_",
    }
    blobs = {"fc1000_w": torch.zeros(1000, 8).numpy(), "conv1_b": torch.zeros(4).numpy()}
    for key, value in weights.items():
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        blobs[key] = value.numpy()
    file.write_bytes(pickle.dumps(blobs))
    return weights


def test_the_model_zoos_resnet_needs_its_conventions(tmp_path):
    file = tmp_path / "R-50.pkl"
    expected = write_caffe2_backbone(file, {})
    assert read_conventions(str(file)) == MSRA_CONVENTIONS
    with pytest.raises(UserError, match=r"INPUT.FORMAT BGR.*PIXEL_STD \[1.0, 1.0, 1.0\].*STRIDE_IN_1X1 True"):
        DACheckpointer(build_detector()).load(str(file))
    model = build_detector(RESNET50 | MSRA_CONVENTIONS)
    DACheckpointer(model).load(str(file))
    assert are_weights_equal(get_bottom_up(model.backbone).state_dict(), expected)


def test_each_kind_of_weights_has_its_conventions(tmp_path):
    file = tmp_path / "weights.pkl"
    stride_in_3x3 = MSRA_CONVENTIONS | {"MODEL.RESNETS.STRIDE_IN_1X1": False}
    write_caffe2_backbone(file, {"MODEL.RESNETS.NUM_GROUPS": 2})
    assert read_conventions(str(file)) == stride_in_3x3 | {"MODEL.PIXEL_STD": [57.375, 57.12, 58.395]}
    write_caffe2_backbone(file, {}, norm="gn")
    assert read_conventions(str(file)) == stride_in_3x3

    arrays = {key: value.numpy() for key, value in build_detector().state_dict().items()}
    file.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}))
    assert read_conventions(str(file)) == MSRA_CONVENTIONS
    file.write_bytes(pickle.dumps({"model": arrays, "__author__": "torchvision"}))
    assert read_conventions(str(file)) == read_conventions("timm://resnet50.tv_in1k")
    assert read_conventions("timm://vit_base_patch16_224.augreg_in21k")["MODEL.PIXEL_STD"] == [127.5] * 3

    torch.save(build_detector().state_dict(), tmp_path / "stock.pth")
    assert read_conventions(str(tmp_path / "stock.pth")) == read_conventions("timm://resnet19") == {}
    (tmp_path / "config.yaml").write_text("VERSION: 2")
    assert read_conventions(str(tmp_path / "stock.pth")) == MSRA_CONVENTIONS


@pytest.mark.parametrize("method", ["load", "load_trained"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
def test_classes_in_another_order_are_matched_by_name(prefix, method, tmp_path):
    original = build_detector().state_dict()
    torch.save({"model": {prefix + key: value for key, value in original.items()}}, tmp_path / "stock.pth")
    model = build_detector()
    checkpointer = DACheckpointer(model, class_names=CLASSES, weights_classes=["Triangle", "disc", "square"])
    getattr(checkpointer, method)(str(tmp_path / "stock.pth"))
    assert torch.equal(model.state_dict()[SCORES], original[SCORES][[1, 2, 0, 3]])
    assert torch.equal(model.state_dict()[DELTAS], original[DELTAS].roll(-4, 0))


def test_a_checkpoint_stores_its_classes_and_conventions(tmp_path):
    original = build_detector()
    DACheckpointer(original, str(tmp_path), class_names=CLASSES).save("saved")
    # MODEL.WEIGHTS_CLASSES is left over from the weights that the run started from.
    settings = RESNET50 | {"MODEL.WEIGHTS": tmp_path / "saved.pth", "MODEL.WEIGHTS_CLASSES": CLASSES[::-1]}

    def load_scores(overrides):
        return load_detector(build_tiny_config(settings=settings | overrides)).state_dict()[SCORES]

    expected = original.state_dict()[SCORES]
    assert read_weights_classes(build_tiny_config(settings=settings)) == CLASSES
    assert torch.equal(load_scores({"MODEL.CLASS_NAMES": CLASSES[::-1]}), expected[[2, 1, 0, 3]])
    assert torch.equal(load_scores({"MODEL.CLASS_NAMES": ["circle", "square", "triangle"]}), expected)
    with pytest.raises(UserError, match="have the classes disc, square, triangle"):
        load_scores({"MODEL.CLASS_NAMES": ["square", "triangle", "star"]})
    with pytest.raises(UserError, match=r"Set MODEL.PIXEL_STD \[58.395, 57.12, 57.375\]"):
        load_scores({"MODEL.PIXEL_STD": [1.0, 1.0, 1.0]})


def test_a_run_that_stored_no_classes_has_them_in_its_config():
    run = ROOT / "tests/stored_runs/format-3"
    names = open_run(run).MODEL.CLASS_NAMES
    model = load_detector(open_run(run, ["MODEL.CLASS_NAMES", names[::-1], "MODEL.DEVICE", "cpu"]))
    assert torch.equal(model.state_dict()[SCORES][:-1], read_saved_weights(run)[SCORES][:-1].flip(0))


@pytest.mark.parametrize(("entry", "prefix"), [("ema", "model."), ("ema_state", ""), ("model_ema", "module.")])
def test_averaged_weights_are_preferred_except_on_resuming(entry, prefix, tmp_path):
    student = build_detector().state_dict()
    teacher = build_detector().state_dict()
    file = str(tmp_path / "both.pth")
    torch.save({"model": student, entry: {prefix + key: value for key, value in teacher.items()}, "state": {}}, file)
    model = build_detector()
    checkpointer = DACheckpointer(model, state=torch.nn.Identity())
    checkpointer.load(file, checkpointables=[])
    assert are_weights_equal(model.state_dict(), teacher)
    checkpointer.load(file)
    assert are_weights_equal(model.state_dict(), student)
    torch.save({"model": student, entry: {"shadow_params": list(teacher.values())}}, file)
    with pytest.raises(UserError, match=f"'{entry}' whose keys"):
        checkpointer.load(file)


def test_new_context_vectors_start_with_no_effect(tmp_path):
    original = build_detector()
    DACheckpointer(original, str(tmp_path), class_names=CLASSES).save("plain")
    model = build_detector(RESNET50 | {"DA.GLOBAL.CONTEXT": True}, method="sw")
    DACheckpointer(model, class_names=CLASSES).load(str(tmp_path / "plain.pth"))
    expected = torch.cat([original.state_dict()[SCORES], torch.zeros(4, 8)], dim=1)
    assert torch.equal(model.state_dict()[SCORES], expected)


def test_weights_that_cannot_be_loaded_stop_the_run_before_it_starts(run_config, tmp_path, monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError("no route\nsecond line")

    monkeypatch.setattr(timm, "create_model", raise_connection_error)
    (tmp_path / "invalid.pth").write_text("invalid")
    for weights, reason in {
        "timm://resnet18.tv_in1k": r"could not be downloaded.*\(no route\)",
        "timm://resnet19": "not one of timm's models",
        tmp_path / "absent.pth": "do not exist",
        tmp_path / "invalid.pth": "could not be loaded",
    }.items():
        with pytest.raises(UserError, match=reason):
            train(run_config(settings={"MODEL.WEIGHTS": weights}))
    assert not list(tmp_path.glob("run/*.pth"))


@pytest.mark.parametrize("damage", ["prefixed", "no box head", "no context"])
def test_weights_that_leave_a_part_random_are_refused(damage, finished_run, tmp_path):
    weights = read_saved_weights(finished_run)
    if damage == "prefixed":
        weights = {f"modelTeacher.{key}": value for key, value in weights.items()}
    else:
        part = "roi_heads.box_head" if damage == "no box head" else "alignment.heads.global"
        weights = {key: value for key, value in weights.items() if not key.startswith(part)}
    torch.save({"model": weights}, tmp_path / "other.pth")
    with pytest.raises(UserError, match="do not fit"):
        load_detector(open_run(finished_run, ["MODEL.WEIGHTS", tmp_path / "other.pth"]))


def test_an_adapted_checkpoint_is_a_plain_faster_rcnn(run_config, pair, tmp_path):
    train(run_config())
    stock_names = ["MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "MODEL.ROI_HEADS.NAME", "StandardROIHeads"]
    stock = DefaultPredictor(open_run(tmp_path / "run", [*stock_names, "MODEL.DEVICE", "cpu"]))
    assert stock.model.state_dict().keys() == {
        key for key in read_saved_weights(tmp_path / "run") if "alignment." not in key
    }
    image = str(pair / "fog/test/0001.png")
    actual = predict(tmp_path / "run", image, overrides=["MODEL.DEVICE", "cpu"]).detections["score"].tolist()
    assert actual
    assert stock(read_image(image, "BGR"))["instances"].scores.tolist() == pytest.approx(actual, abs=1e-4)


def test_a_run_from_another_machine_opens(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "moved")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["MODEL"] |= {"DEVICE": "cuda:7", "PRECISION": "float16"}
    config["SOLVER"]["KEY_OF_A_LATER_DETECTRON2"] = 1
    config["DATASETS"] |= {"TRAIN": ["/gone.json"], "TARGET": ["/gone"], "TEST": ["/gone.json"]}
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    loaded = load_detector(open_run(run)).state_dict()
    assert all(torch.equal(loaded[key].cpu(), value) for key, value in read_saved_weights(finished_run).items())
    (run / "config.yaml").write_text(yaml.safe_dump(config | {"RUN_FORMAT": 99}))
    with pytest.raises(UserError, match="later dafrcnn-ext"):
        open_run(run)
