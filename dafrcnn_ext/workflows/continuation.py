"""The settings for a short continuation of a run: with a few labelled target images, or with no labels at all."""

from pathlib import Path
from typing import Any

from ..config.loading import CONFIGS
from ..runs.directory import is_run_directory, read_saved_config

FEW_LABELS_OVERLAY = CONFIGS / "few-labels.yaml"
SOURCE_FREE_OVERLAY = CONFIGS / "source-free.yaml"
# The learning rate with no labels at all, over the parent's.
SOURCE_FREE_LR_FACTOR = 0.5


def read_continuation_settings(
    weights: Path, has_source: bool, has_target_labels: bool
) -> tuple[list[Path], dict[str, Any]]:
    """The overlays and the optimizer keys for continuing the run that `weights` is or belongs to.

    Both are empty if there is no such run, or if the source is the only labelled data. The low learning rate that
    protects a user's own detector would learn too little in a short schedule, so the rate follows the parent's.
    """
    run = weights if weights.is_dir() else weights.parent
    if not is_run_directory(run) or (has_source and not has_target_labels):
        return [], {}
    solver = read_saved_config(run).SOLVER
    settings = {f"SOLVER.{key}": solver[key] for key in ("OPTIMIZER", "BASE_LR", "TRUNK_LR_FACTOR", "WEIGHT_DECAY")}
    if has_target_labels:
        return [FEW_LABELS_OVERLAY], settings
    return [SOURCE_FREE_OVERLAY], settings | {"SOLVER.BASE_LR": SOURCE_FREE_LR_FACTOR * solver.BASE_LR}
