"""YOLO, in Ultralytics' and Darknet's layouts: a text file for each image, with a row for each object."""

from .reader import OPTIONS, is_recognized, read_dataset
from .writer import list_label_files, write_yolo

__all__ = ["OPTIONS", "is_recognized", "list_label_files", "read_dataset", "write_yolo"]
