import json
import math

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from torch.nn import functional as F

from dafrcnn_ext.modeling.ignored_regions import merge_ignored_logits

from .conftest import MICRO, build_tiny_config, make_image_input, take_batches


def make_regions(boxes, classes):
    return Instances((64, 64), gt_boxes=Boxes(torch.tensor(boxes).reshape(-1, 4)), gt_classes=torch.tensor(classes))


def test_a_covered_background_proposal_may_be_the_ignored_class():
    boxes = Boxes(torch.tensor([[0, 0, 8, 8], [0, 0, 8, 8], [30, 30, 38, 38], [50, 50, 58, 58]]))
    proposals = Instances((64, 64), proposal_boxes=boxes, gt_classes=torch.tensor([2, 1, 2, 2]))
    regions = make_regions([[0, 0, 6, 9], [50, 50, 64, 64]], [0, -1])
    logits = merge_ignored_logits(torch.tensor([[0.5, 0.3, 0.2]] * 4).log(), [proposals], [regions])
    losses = F.cross_entropy(logits, proposals.gt_classes, reduction="none")
    assert losses.tolist() == pytest.approx([-math.log(value) for value in (0.7, 0.3, 0.2, 1)], abs=1e-6)


def compute_output_gradients(is_unlabelled):
    """For images with no object, some of which leave class 1 unlabelled: each output's values and their gradient."""
    model = build_model(build_tiny_config("source-only", settings=MICRO | {"DA.ICR.ENABLED": True}))
    layers = [model.proposal_generator.rpn_head.objectness_logits, model.roi_heads.box_predictor.cls_score]
    outputs = {}
    for layer in [*layers, model.alignment.heads["icr"]]:
        layer.register_forward_hook(lambda module, inputs, output: outputs.update({module: output}))
    unlabelled = {"ignored_regions": make_regions([[0, 0, 64, 64]], [1])}
    losses = model([make_image_input(boxes=[]) | (unlabelled if flag else {}) for flag in is_unlabelled])
    return list(outputs.values()), torch.autograd.grad(sum(losses.values()), list(outputs.values()))


def test_an_unlabelled_class_gets_no_negative_in_the_rpn_the_box_head_or_icr(storage):
    _, (rpn, box_head, icr) = compute_output_gradients([False, True])
    box_head = box_head.unflatten(0, (2, -1)).sum(1)
    # A positive gradient lowers the logit: the mark of a negative.
    assert (rpn.flatten(1) > 0).any(dim=1).tolist() == [True, False]
    assert (box_head[:, :3] > 0).tolist() == (icr > 0).tolist() == [[True, True, True], [True, False, True]]


def test_the_rpn_keeps_its_lowest_scoring_negatives_if_no_image_has_every_class_labelled(storage):
    (logits, *_), (gradient, *_) = compute_output_gradients([True, True])
    assert (gradient > 0).any()
    assert logits[gradient > 0].max() < logits.quantile(0.75)


def test_a_source_that_lacks_a_class_is_ignored_for_it_everywhere(run_config, pair, tmp_path):
    coco = json.loads((pair / "fog/train.json").read_text())
    for image in coco["images"]:
        image["file_name"] = str(pair / "fog/train" / image["file_name"])
    coco["categories"] = coco["categories"][:2]
    coco["annotations"] = [item for item in coco["annotations"] if item["category_id"] != 3]
    (tmp_path / "partial.json").write_text(json.dumps(coco))
    sources = [str(pair / "clear/train.json"), str(tmp_path / "partial.json")]
    batches = take_batches(run_config("source-only", settings={"DATASETS.TRAIN": sources}), 8)
    for item in (item for batch in batches for item in batch):
        regions = item["ignored_regions"]
        expected = [(2, [0, 0, 64, 64])] if "fog" in item["file_name"] else []
        assert list(zip(regions.gt_classes.tolist(), regions.gt_boxes.tensor.tolist(), strict=True)) == expected
