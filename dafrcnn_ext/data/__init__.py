"""Datasets, and the way from them to batches. Importing this registers the benchmarks' names."""

from .benchmarks import register_benchmarks
from .catalog import Domains, check_dataset, load_dataset, load_domains, parse_class_map
from .dataset import Dataset
from .io.images import read_image
from .loader import build_da_test_loader, build_da_train_loader
from .mapper import DomainMapper
from .registry import register_domain
from .transforms.fsdr import FSDR

__all__ = [
    "FSDR",
    "Dataset",
    "DomainMapper",
    "Domains",
    "build_da_test_loader",
    "build_da_train_loader",
    "check_dataset",
    "load_dataset",
    "load_domains",
    "parse_class_map",
    "read_image",
    "register_domain",
]

register_benchmarks()
