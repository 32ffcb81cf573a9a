"""Build a `Dataset` from labels that are read image by image."""

import os
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from ...errors import UserError
from ..class_names import group_spellings
from ..dataset import IGNORED_REGION, OBJECT, Dataset
from .geometry import compute_bounds
from .request import Request

# Names up to this length are symbols, as in chess or chemistry, whose letter case is no typing mistake.
MAX_SYMBOL_LENGTH = 2


class Box(NamedTuple):
    """One object, with its corners as `OBJECT` has them. With the name None, an ignored region."""

    name: str | None
    corners: Sequence[float]
    crowd: bool = False
    difficult: bool = False
    segmentation: Any = None  # a tuple of (N, 2) polygons, or COCO's RLE


class Labels(NamedTuple):
    """The objects of one image, and its width and height if the labels state them."""

    boxes: Sequence[Box] = ()
    size: tuple[float, float] = (0, 0)
    skipped_shapes: Sequence[str] = ()  # the type of each shape that has no area, such as "point"


def build_polygon_box(name: str | None, *polygons: NDArray) -> Box:
    """Return the object that consists of these (N, 2) polygons."""
    valid_polygons = tuple(polygon for polygon in polygons if len(polygon) >= 3)
    return Box(name, compute_bounds(polygons), segmentation=valid_polygons or None)


def merge_grouped_polygons(boxes: Iterable[tuple[Hashable, Box]]) -> list[Box]:
    """Return the boxes of (group id, box) pairs. Polygons of one class and group are the parts of one object."""
    groups: dict[Hashable, list[Box]] = {}
    for index, (group_id, box) in enumerate(boxes):
        is_part = group_id is not None and isinstance(box.segmentation, tuple)
        groups.setdefault((group_id, box.name) if is_part else index, []).append(box)
    merged = []
    for first, *others in groups.values():
        polygons = (*first.segmentation, *(part for box in others for part in box.segmentation)) if others else ()
        merged.append(first._replace(corners=compute_bounds(polygons), segmentation=polygons) if others else first)
    return merged


def assemble_dataset(
    request: Request,
    format_name: str,
    root: Path,
    files: list[str],
    read_labels: Callable[[str], Labels],
    classes: Sequence[str] = (),
    use_threads: bool = False,
) -> Dataset:
    """Return the dataset of `files` under `root`. An image whose labels cannot be read becomes one of its errors.

    Args:
        read_labels: reads the labels of one of `files`. It is not called if the request is for images alone.
        classes: those known beforehand. Others follow them in order of occurrence.
        use_threads: whether `read_labels` releases the GIL, so that threads help.
    """

    def try_read_labels(name: str) -> Labels | UserError:
        try:
            return read_labels(name)
        except UserError as error:
            return UserError(str(error))  # without its traceback, which would keep the file's content alive

    label_by_name: dict[str | None, int] = {None: -1}
    label_by_name |= {name: label for label, name in enumerate(dict.fromkeys(classes))}
    sizes = np.zeros((len(files), 2), np.int64)
    rows = array("d")
    segmentations = []
    skipped_counts: Counter[str] = Counter()
    errors = []
    names = files if request.labels else []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(try_read_labels, names) if use_threads else map(try_read_labels, names)
        for image, result in enumerate(tqdm(results, "Reading labels", len(names), delay=2, leave=False, disable=None)):
            if isinstance(result, UserError):
                errors.append(str(result))
                continue
            sizes[image] = result.size
            if result.skipped_shapes:
                skipped_counts.update(result.skipped_shapes)
            for name, corners, crowd, difficult, segmentation in result.boxes:
                if segmentation:
                    segmentations.append(segmentation)
                label = label_by_name.setdefault(name, len(label_by_name) - 1)
                rows.extend((image, label, *corners, crowd, difficult, len(segmentations) if segmentation else 0))
    if skipped_counts:
        counts = ", ".join(f"{count} {kind}" for kind, count in skipped_counts.items())
        request.notes.append(f"shapes that outline no object were left out: {counts}.")

    table = np.frombuffer(rows).reshape(-1, 9)
    objects = np.zeros(len(table), OBJECT)
    field_columns: tuple[int | slice, ...] = (0, 1, slice(2, 6), 6, 7, 8)
    for name, columns in zip(OBJECT.names or (), field_columns, strict=True):
        objects[name] = table[:, columns]
    regions = objects[objects["label"] < 0][["image", "box"]].astype(IGNORED_REGION)
    return Dataset(
        request.origin,
        format_name,
        root,
        files,
        range(1, len(files) + 1),
        sizes,
        tuple(name for name in label_by_name if name is not None),
        objects[objects["label"] >= 0] if len(regions) else objects,
        ignored_regions=regions,
        segmentations=segmentations,
        errors=tuple(dict.fromkeys(errors)),
    )


def merge_case_variants(dataset: Dataset) -> Dataset:
    """Return `dataset` with names such as "Car" and "car" as one class, for formats without a class list."""
    groups = [names for key, names in group_spellings(dataset.classes).items() if len(key) > MAX_SYMBOL_LENGTH]
    return dataset.rename_classes({name: first for first, *others in groups for name in others})
