"""Domain-adaptive Faster R-CNN for Detectron2. Importing the package registers its components."""

from typing import Any

from .dependencies import require_detectron2

__version__ = "0.7.0"

with require_detectron2():
    import detectron2.engine  # noqa: F401

from . import modeling
from .config import add_da_config, load_config, register_config
from .data import FSDR, build_da_train_loader, register_domain
from .engine import DATrainer
from .engine.solver import build_optimizer
from .errors import (
    ConfigError,
    DatasetError,
    ExportError,
    OutputError,
    RunError,
    RunLockedError,
    TrainingError,
    UserError,
    WeightsError,
)
from .exporting import export
from .inference import Predictor
from .workflows.adapt import adapt
from .workflows.assess import assess_models
from .workflows.compare import compare
from .workflows.datasets import check_dataset, convert_dataset, fetch_pair
from .workflows.demo import run_demo
from .workflows.distance import distance
from .workflows.evaluate import evaluate
from .workflows.predict import Predictions, predict
from .workflows.select import select_images
from .workflows.spectra import analyse_spectrum, preview_fsdr

__all__ = [
    "FSDR",
    "ConfigError",
    "DATrainer",
    "DatasetError",
    "ExportError",
    "OutputError",
    "Predictions",
    "Predictor",
    "RunError",
    "RunLockedError",
    "TrainingError",
    "UserError",
    "WeightsError",
    "__version__",
    "adapt",
    "add_da_config",
    "analyse_spectrum",
    "assess_models",
    "build_da_train_loader",
    "build_optimizer",
    "check_dataset",
    "compare",
    "convert_dataset",
    "distance",
    "evaluate",
    "export",
    "fetch_pair",
    "load_config",
    "modeling",
    "predict",
    "preview_fsdr",
    "register_config",
    "register_domain",
    "run_demo",
    "select_images",
    "write_report",
]


def __getattr__(name: str) -> Any:
    """Import `write_report` on first use, because Matplotlib is slow to import."""
    if name == "write_report":
        from .report import write_report

        return write_report
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
