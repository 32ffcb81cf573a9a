"""Inspect a trained detector: its high-level backbone map, and what follows from that."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from numpy.typing import NDArray
from torch import Tensor
from torchvision.ops import roi_align

from ..checkpoint import load_detector
from ..data import Dataset, DomainMapper
from ..evaluation import convert_to_detections
from ..modeling import get_bottom_up
from ..modeling.precision import build_autocast

CONFIDENT_SCORE = 0.5


@dataclass
class ProbeOutput:
    """A detector's detections and high-level backbone map for one image."""

    detections: NDArray[Any]
    feature: Tensor  # (C, H, W), without padding
    cells_per_pixel: tuple[float, float]  # in x and y

    @property
    def confident_detections(self) -> NDArray[Any]:
        return self.detections[self.detections["score"] >= CONFIDENT_SCORE]

    def pool_boxes(self, boxes: NDArray) -> NDArray[np.float32]:
        """The map's mean over each of `boxes` (R, 4), which are in the image's pixels. Shape (R, C)."""
        cells = torch.from_numpy(boxes * (self.cells_per_pixel * 2)).to(self.feature)
        return roi_align(self.feature[None], [cells], 1, aligned=True).flatten(1).cpu().numpy()

    def compute_heatmap(self) -> NDArray[np.float32]:
        """Each location's distance from the image's mean feature vector, over the mean vector length. Shape (H, W).

        The length alone would be constant for a backbone that normalizes each location.
        """
        distances = (self.feature - self.feature.mean(dim=(1, 2), keepdim=True)).norm(dim=0)
        return (distances / self.feature.norm(dim=0).mean().clamp(min=1e-12)).cpu().numpy()


class Probe:
    """A run's detector, opened to read DA.LAST_FEATURE or, if its backbone has no such map, the coarsest one."""

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg = cfg
        self.model: Any = load_detector(cfg)
        self.mapper = DomainMapper(cfg, is_train=False)
        self.bottom_up = get_bottom_up(self.model.backbone)
        shapes = self.bottom_up.output_shape()
        coarsest = sorted(shapes, key=lambda name: shapes[name].stride)[-1]
        self.feature_name = cfg.DA.LAST_FEATURE if cfg.DA.LAST_FEATURE in shapes else coarsest
        self.stride = shapes[self.feature_name].stride

    def inspect_images(self, dataset: Dataset) -> Iterator[ProbeOutput]:
        """The output for each image of `dataset` in turn."""
        maps: dict[str, Tensor] = {}
        for index, record in enumerate(dataset):
            item = self.mapper(record)
            hook = self.bottom_up.register_forward_hook(lambda module, inputs, outputs: maps.update(outputs))
            with hook, torch.no_grad(), build_autocast(self.cfg):
                detections = convert_to_detections(self.model([item])[0]["instances"], index)
            rows, columns = np.array(item["image"].shape[1:]) / self.stride
            feature = maps[self.feature_name][0, :, : int(np.ceil(rows)), : int(np.ceil(columns))].float().contiguous()
            yield ProbeOutput(detections, feature, (columns / item["width"], rows / item["height"]))

    @torch.no_grad()
    def compute_class_maps(self, output: ProbeOutput) -> NDArray[np.float32] | None:
        """ICR's logit for each class at each location, (K, H, W), if the run has that head."""
        if not self.cfg.DA.ICR.ENABLED:
            return None
        return self.model.alignment.heads["icr"].logits(output.feature[None])[0].cpu().numpy()
