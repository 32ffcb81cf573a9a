"""The hook that labels the target's sites between steps, in rounds."""

import logging
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase
from detectron2.utils import comm
from numpy.lib.recfunctions import structured_to_unstructured, unstructured_to_structured
from torch import nn

from ..config import get_burn_in_steps
from ..data.catalog import compute_digest
from ..data.fitting import compute_resize_scales, compute_window_area
from ..data.loader import DATrainLoader
from ..data.sampling import PseudoLabels, compute_scale_factors, list_other_images
from ..data.sites import (
    Site,
    SiteTestSize,
    compute_probabilities,
    configure_for_dataset,
    find_modal_size,
    replace_test_size,
)
from ..data.transforms.resize import get_tile_size
from ..errors import ConfigError
from . import pseudo_labels, target_scale
from .ema import EMATeacherHook
from .views import FUSED_DETECTION

logger = logging.getLogger(__name__)

MIN_ROUND_IMAGE_COUNT = 32
_PLAIN_STATE = ("test_sizes", "tile_size", "target_digest", "first_image", "image_count")


class SiteLabeller:
    """The test size and the teacher's latest detections of one target site."""

    def __init__(self, cfg: CfgNode, model: nn.Module, site: Site, window_budget: float) -> None:
        """`window_budget` is the area that one round may run `model` on, in training windows."""
        self.run_cfg = cfg
        self.model = model
        self.site = site.sample(len(site))
        self.window_budget = window_budget
        self.test_sizes: list[int] = []
        self.tile_size = cfg.INPUT.TILE_SIZE_TEST  # not saved in the config: prediction chooses for its own images
        self.target_digest = compute_digest([site])
        self.first_image = 0  # the current round's images, in the endless repetition of `self.site`
        self.image_count = 0
        self.detections = np.empty(0, FUSED_DETECTION)

    @property
    def cfg(self) -> CfgNode:
        """The run's config, with this site's test size and tile size once those are measured."""
        if not self.test_sizes:
            return self.run_cfg
        cfg = replace_test_size(self.run_cfg, *self.test_sizes)
        cfg.INPUT.update(TILE_SIZE_TEST=self.tile_size)
        return cfg

    def measure_scale(self, unreadable_paths: Container[str]) -> None:
        """Set `tile_size` and `test_sizes`. Under FIT.TARGET_SCALE, those give objects the source's size."""
        cfg = configure_for_dataset(self.run_cfg, self.site)  # a parent run may have measured this site
        self.test_sizes = [cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST]
        images = self.site.select(list_other_images(self.site, unreadable_paths))
        self.tile_size = comm.all_gather(target_scale.fit_tile_size(cfg, self.model, images).INPUT.TILE_SIZE_TEST)[0]
        cfg = self.cfg
        factor = 1.0
        if cfg.FIT.TARGET_SCALE and cfg.MODEL.OBJECT_SIZES and cfg.INPUT.MIN_SIZE_TEST and not get_tile_size(cfg):
            area_count = sum(view.scale**2 for view in target_scale.VIEWS)
            image_count = int(self._count_affordable_images(area_count))
            factor = comm.all_gather(target_scale.measure_scale_factor(cfg, self.model, self.site, image_count))[0]
            long_side = np.median(self.site.sizes.max(1) * compute_resize_scales(cfg, self.site.sizes)[:, 0])
            factor = min(factor, max(1.0, cfg.FIT.MAX_SIDE / long_side))
        self.test_sizes = [round(cfg.INPUT.MIN_SIZE_TEST * factor), round(cfg.INPUT.MAX_SIZE_TEST * factor)]
        if factor != 1:
            logger.info(
                f"The objects of {self.site.name} are {1 / factor:.2f} times the size of the source's, so its images "
                f"are resized to a short side of {self.test_sizes[0]} for training and prediction."
            )

    def advance_round(self) -> None:
        """Detect objects in the next images."""
        affordable_count = self._count_affordable_images(sum(view.scale**2 for view in pseudo_labels.VIEWS))
        self.first_image += self.image_count
        self.image_count = max(1 if get_tile_size(self.cfg) else MIN_ROUND_IMAGE_COUNT, round(affordable_count))
        self._detect_round_objects()

    def select_labels(self) -> PseudoLabels:
        """The pseudo-labels of the current round."""
        cfg = self.cfg
        images = self._get_round_images()
        factors = compute_scale_factors(cfg, images.sizes)
        labels = pseudo_labels.select_pseudo_labels(cfg, images, self.detections, float(np.median(factors)))
        return labels._replace(image_scale_factors=factors) if get_tile_size(cfg) else labels

    def state_dict(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in _PLAIN_STATE}
        return state | {"detections": torch.from_numpy(structured_to_unstructured(self.detections, np.float64).copy())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """`model` must have its weights: if images were deleted since `state`, the round's are labelled again."""
        digest = self.target_digest
        for name in state.keys() & _PLAIN_STATE:
            setattr(self, name, state[name])
        self.detections = unstructured_to_structured(state["detections"].numpy(), FUSED_DETECTION)
        if self.image_count and digest != self.target_digest:
            self._detect_round_objects()
        self.target_digest = digest

    def _count_affordable_images(self, area_count: float) -> float:
        """How many images, at `area_count` times their test area each, one round's budget covers."""
        cfg = self.cfg
        sizes = self.site.sizes
        image_area = np.mean((sizes * compute_resize_scales(cfg, sizes)).prod(1))
        return float(self.window_budget * compute_window_area(cfg, sizes) / (area_count * image_area))

    def _detect_round_objects(self) -> None:
        self.image_count = min(self.image_count, len(self.site))
        self.detections = pseudo_labels.generate_fused_detections(self.cfg, self.model, self._get_round_images())

    def _get_round_images(self) -> Site:
        return self.site.select(((self.first_image + np.arange(self.image_count)) % len(self.site)).tolist())


class SelfTrainingHook(HookBase):
    """At the start of each of TEACHER.ROUNDS, has the teacher label the next target images for the trainer's loader.

    The rounds divide the steps after the burn-in evenly, and the sites divide a round's budget by their probabilities.
    Before the first round, each site's test size is measured and set in the trainer's config.
    """

    def __init__(self, cfg: CfgNode, teacher: EMATeacherHook) -> None:
        self.teacher = teacher
        boundaries = np.linspace(get_burn_in_steps(cfg), cfg.SOLVER.MAX_ITER, cfg.TEACHER.ROUNDS, endpoint=False)
        self.round_starts = sorted(set(boundaries.astype(int).tolist()))
        self.labellers: list[SiteLabeller] = []
        self.rounds: list[dict[str, Any]] = []

    def before_train(self) -> None:
        if not self.labellers:
            self._build_labellers()
        if self._has_labels():
            self.loader.set_pseudo_labels(*(labeller.select_labels() for labeller in self.labellers))

    def before_step(self) -> None:
        step = self.trainer.iter
        if step in self.round_starts or (step > self.round_starts[0] and not self._has_labels()):
            self._label_round(step)

    def summarize(self) -> dict[str, Any]:
        """For `results.json`."""
        has_labels = any(count for entry in self.rounds for count in entry["label_counts"].values())
        return {"self_trained": has_labels, "self_training_rounds": self.rounds}

    def state_dict(self) -> dict[str, Any]:
        sites = {labeller.site.spec_index: labeller.state_dict() for labeller in self.labellers}
        return {"sites": sites, "rounds": self.rounds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rounds = state["rounds"]
        self._build_labellers()
        for labeller in self.labellers:
            if site_state := state["sites"].get(labeller.site.spec_index):
                labeller.load_state_dict(site_state)
        if all(labeller.test_sizes for labeller in self.labellers):
            self._publish_test_sizes()

    def _build_labellers(self) -> None:
        cfg = self.trainer.cfg
        self.loader = self.trainer.data_loader
        if not isinstance(self.loader, DATrainLoader):
            raise ConfigError(
                "TEACHER.SELF_TRAIN needs the loader of build_da_train_loader(cfg, mapper). Return that from "
                "build_train_loader, or set TEACHER.SELF_TRAIN False."
            )
        sites = self.loader.domains.targets
        step_count = (cfg.SOLVER.MAX_ITER - self.round_starts[0]) / len(self.round_starts)
        window_budget = cfg.TEACHER.LABELLING_BUDGET * step_count * cfg.SOLVER.IMS_PER_BATCH
        self.labellers = [
            SiteLabeller(cfg, self.teacher.model, site, probability * window_budget)
            for site, probability in zip(sites, compute_probabilities(sites), strict=True)
        ]

    def _has_labels(self) -> bool:
        return all(labeller.image_count for labeller in self.labellers)

    def _label_round(self, step: int) -> None:
        self.loader.exclude_unreadable_images()
        for labeller in self.labellers:
            if not labeller.test_sizes:
                labeller.measure_scale(self.loader.monitor.unreadable_paths)
            labeller.advance_round()
        self._publish_test_sizes()
        self.loader.exclude_unreadable_images()  # an image that the teacher could not read has no detections
        all_labels = [labeller.select_labels() for labeller in self.labellers]
        self.loader.set_pseudo_labels(*all_labels)
        for labeller, labels in zip(self.labellers, all_labels, strict=True):
            self._record_round(step, labeller.site.name, labels)

    def _publish_test_sizes(self) -> None:
        """Set the config's test size to the sites' geometric mean, and with several sites, list each one's."""
        settings = self.trainer.cfg.INPUT
        sites = [labeller.site for labeller in self.labellers]
        sizes = np.array([labeller.test_sizes for labeller in self.labellers], float)
        min_size, max_size = np.rint((sizes.T ** compute_probabilities(sites)).prod(1)).astype(int).tolist()
        entries = [
            list(SiteTestSize(labeller.site.name, *find_modal_size(labeller.site), *labeller.test_sizes))
            for labeller in self.labellers
        ]
        has_one_size = (sizes == sizes[0]).all()
        settings.update(MIN_SIZE_TEST=min_size, MAX_SIZE_TEST=max_size, SITE_TEST_SIZES=[] if has_one_size else entries)

    def _record_round(self, step: int, site_name: str, labels: PseudoLabels) -> None:
        names = self.trainer.cfg.MODEL.CLASS_NAMES
        objects = labels.dataset.objects
        counts = np.bincount(objects["label"][~objects["crowd"]], minlength=len(names)).tolist()
        unlabelled = [names[label] for label in labels.unlabelled_classes]
        self.rounds.append(
            {
                "step": step,
                "site": site_name,
                "image_count": len(labels.dataset),
                "label_counts": dict(zip(names, counts, strict=True)),
                "unlabelled_classes": unlabelled,
            }
        )
        withheld = f" It has not learnt {', '.join(unlabelled)}, so those give no negatives." if unlabelled else ""
        logger.info(
            f"Step {step}: the teacher labelled {sum(counts)} objects in {len(labels.dataset)} images of "
            f"{site_name}.{withheld}"
        )
