"""COCO JSON (https://cocodataset.org/#format-data): one file, or a directory with a file for each split."""

from .reader import OPTIONS, is_recognized, read_dataset
from .writer import convert_to_coco, write_coco

__all__ = ["OPTIONS", "convert_to_coco", "is_recognized", "read_dataset", "write_coco"]
