"""`dafrcnn adapt` as a function."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from ..checkpoint.conventions import get_timm_conventions
from ..checkpoint.detector_import import read_detector_settings
from ..checkpoint.pretrained import TIMM_SCHEME
from ..config.loading import list_stated_keys, load_config
from ..engine import join_process_group
from ..engine.global_state import seed_global_generators
from ..errors import ConfigError
from ..runs.directory import read_saved_config
from ..runs.layout import REPORT_FILE, list_checkpoints
from .arguments import (
    ClassMap,
    Datasets,
    Overrides,
    SiteWeights,
    normalize_class_map,
    normalize_overrides,
    normalize_site_weights,
    normalize_specs,
)
from .continuation import read_continuation_settings
from .train import build_adaptation_config, train

logger = logging.getLogger(__name__)


def adapt(
    source: Datasets = (),
    target: Datasets = (),
    *,
    out: str | Path,
    test: Datasets = (),
    labelled_target: Datasets = (),
    site_weights: SiteWeights = (),
    method: str = "auto",
    preset: str | None = None,
    backbone: str | None = None,
    weights: str | Path | None = None,
    weights_config: str | Path | None = None,
    weights_classes: str | Path | Sequence[str] = (),
    class_map: ClassMap = (),
    configs: str | Path | Sequence[str | Path] = (),
    overrides: Overrides = (),
    seed: int = 0,
    resume: bool = False,
    report: bool = True,
    progress: bool = True,
) -> dict[str, Any]:
    """Train on `source` for `target` into the run directory `out`, and return its `results.json`.

    The arguments are the options of `dafrcnn adapt`; `test` is its --eval. With `weights` and no `source`, the detector
    is adapted on `target` alone. Under `torchrun`, every process but the first returns an empty dict.
    """
    out = Path(out)
    is_resumed = resume and bool(list_checkpoints(out))
    if not weights and (weights_config or weights_classes):
        raise ConfigError("--weights-config and --weights-classes describe the --weights, which are not given.")
    if weights and backbone:
        raise ConfigError(f"--weights {weights} has its own backbone, so --backbone {backbone} cannot be used with it.")
    rules = normalize_class_map(class_map)
    detector = _get_backbone_settings(backbone) if backbone else {}
    if weights and not is_resumed:  # a run has saved these settings, and its parent may be gone
        # A link to a run may be repointed while this run trains. A linked file has its config beside the link.
        path = Path(weights).resolve() if Path(weights).is_dir() else Path(weights)
        detector = read_detector_settings(path, weights_config, weights_classes, rules)
    files = list(map(Path, normalize_specs(configs)))
    if weights and not is_resumed:
        stated = load_config(*files, overrides=normalize_overrides(overrides)).DATASETS
        overlays, solver_settings = read_continuation_settings(
            Path(weights), bool(source or stated.TRAIN), bool(labelled_target or stated.TARGET_LABELLED)
        )
        detector |= solver_settings
        files = overlays + files
    datasets = (normalize_specs(source), normalize_specs(target), normalize_specs(test))
    cfg = build_adaptation_config(*datasets, out, method, preset, seed, files, normalize_overrides(overrides), detector)
    if is_resumed and weights:  # the saved rules begin with the parent's
        cfg.DATASETS.CLASS_MAP = read_saved_config(out).DATASETS.CLASS_MAP
        rules = tuple(rule for rule in rules if rule not in cfg.DATASETS.CLASS_MAP)
    cfg.DATASETS.CLASS_MAP += rules
    cfg.DATASETS.TARGET_LABELLED += normalize_specs(labelled_target)
    cfg.DATASETS.SITE_WEIGHTS += normalize_site_weights(site_weights)
    if backbone and not cfg.MODEL.FPN.IN_FEATURES:
        raise ConfigError(f"--backbone goes under an FPN, and the preset {cfg.PRESET} has none. Use cpu or gpu.")
    if not (is_resumed or cfg.DATASETS.TRAIN or (weights and cfg.DATASETS.TARGET)):
        raise ConfigError("Give labelled images with --source, or a trained detector with --weights and a --target.")
    arguments = {
        "DATASETS.CLASS_MAP": rules,
        "DATASETS.SITE_WEIGHTS": site_weights,
        "MODEL.BACKBONE.TIMM_NAME": backbone,
        "PRESET": preset,
    }
    stated_keys = list_stated_keys(files, overrides) | {"SEED"} | {key for key, value in arguments.items() if value}
    with join_process_group(cfg.MODEL.DEVICE):
        results = train(cfg, resume, progress, stated_keys=stated_keys)
    if results and report:
        with seed_global_generators(read_saved_config(out)):  # the libraries of the figures draw from them
            _write_run_report(cfg)
    return results


def _get_backbone_settings(name: str) -> dict[str, Any]:
    """The config keys that put timm's pretrained model `name` under the preset's FPN."""
    if not get_timm_conventions(name):
        raise ConfigError(f"--backbone must be a pretrained model of timm, such as convnext_atto.d2_in1k; got {name}.")
    return {
        "MODEL.BACKBONE.NAME": "build_timm_fpn_backbone",
        "MODEL.BACKBONE.TIMM_NAME": name,
        "MODEL.WEIGHTS": TIMM_SCHEME + name,
    }


def _write_run_report(cfg: CfgNode) -> None:
    try:
        from ..report import write_report

        write_report([cfg.OUTPUT_DIR], Path(cfg.OUTPUT_DIR, REPORT_FILE), overrides=["MODEL.DEVICE", cfg.MODEL.DEVICE])
    except Exception as error:  # the model is saved, and no fault in a figure may make the run look failed
        logger.warning(f"The report could not be written ({error}). The model is not affected.")
