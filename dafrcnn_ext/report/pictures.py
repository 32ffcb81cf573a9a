"""The report's pictures: one image with each model's output side by side, and close-ups of errors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from ..analysis.detection_errors import classify_detections
from ..data import Dataset, read_image
from ..data.class_names import merge_class_lists
from .evidence import Evidence, Sample
from .text import format_label

PANEL_SIDE = 480
CLOSE_UP_SIDE = 240
MAX_LABEL_COUNT = 25
# A color and a line style, so that they stay apart for colour-blind readers and in print.
BOX_STYLES = {
    "hit": ("#00e676", "-"),
    "false alarm": ("#ff1744", ":"),
    "miss": ("#ffea00", "--"),
    "box": ("#00e5ff", "-"),
}


def plot_detections(sample: Sample, index: int, models: Sequence[Evidence]) -> Figure:
    """Image `index` of the models' last sample: its ground truth, if any, and each model's confident detections."""
    figure, axes = _create_image_row(sample.dataset, index, len(models) + sample.is_labelled)
    image = sample.dataset.select([index])
    if sample.is_labelled:
        _draw_boxes(axes.pop(0), "Ground truth", {"box": image.objects}, image.classes)
    for axis, model in zip(axes, models, strict=True):
        detections = model.domains[-1].outputs[index].confident_detections
        detections["image"] = 0
        classes = merge_class_lists([model.classes, image.classes])  # an object of a class that it lacks is a miss
        if sample.is_labelled:
            outcomes = classify_detections(image.reindex_classes(classes), detections)
            boxes = dict(zip(("hit", "false alarm", "miss"), outcomes, strict=True))
            counts = "Hits {}, false alarms {}, misses {}".format(*map(len, outcomes))
        else:
            boxes = {"box": detections}
            counts = f"Detections {len(detections)}"
        _draw_boxes(axis, f"{format_label(model.name)}\n{counts}", boxes, classes)
    return figure


def plot_heatmaps(
    dataset: Dataset, index: int, maps: Sequence[tuple[str, NDArray]], limits: tuple[float, float]
) -> Figure:
    """Image `index`, then each of `maps` (a title and its values) over it, on one color scale."""
    figure, axes = _create_image_row(dataset, index, len(maps) + 1)
    width, height = dataset.sizes[index].tolist()
    for axis, (title, values) in zip(axes[1:], maps, strict=True):
        layer = axis.imshow(values, "inferno", alpha=0.65, interpolation="bilinear", extent=(0, width, height, 0))
        layer.set_clim(*limits)
        axis.set_title(title, fontsize=9)
    figure.colorbar(layer, figure.add_axes((0.945, 0.1, 0.01, 0.65))).ax.tick_params(labelsize=7)
    return figure


def draw_close_up(dataset: Dataset, row: np.void, kind: str) -> Image.Image:
    """A square around the box of `row`, an object or a detection, which is outlined in the color of `kind`."""
    image = Image.fromarray(read_image(dataset.path(row["image"])))
    corners = row["box"].reshape(2, 2)
    side = min(max(2.5 * np.ptp(corners, axis=0).max(), 64), max(image.size))
    margins = np.subtract(image.size, side)  # negative where the square is larger than the image
    origin = np.where(margins < 0, margins / 2, np.clip(corners.mean(axis=0) - side / 2, 0, margins))
    close_up = image.crop((*origin, *(origin + side))).resize((CLOSE_UP_SIDE, CLOSE_UP_SIDE))
    outline = ((corners - origin) * CLOSE_UP_SIDE / side).ravel().tolist()
    ImageDraw.Draw(close_up).rectangle(outline, outline=BOX_STYLES[kind][0], width=2)
    return close_up


def _create_image_row(dataset: Dataset, index: int, panel_count: int) -> tuple[Figure, list[Axes]]:
    image = Image.fromarray(read_image(dataset.path(index)))
    width, height = image.size
    image.thumbnail((PANEL_SIDE, PANEL_SIDE))
    figure_height = 3.2 * np.clip(height / width, 0.3, 1.5) + 0.7
    figure = Figure((3.3 * panel_count + 0.3, figure_height))
    margins = {"left": 0.005, "right": 0.935, "bottom": 0.01, "top": 1 - 0.65 / figure_height, "wspace": 0.02}
    axes = list(figure.subplots(1, panel_count, squeeze=False, gridspec_kw=margins)[0])
    figure.text(0.005, 0.99, format_label(dataset.files[index], 40 * panel_count), size=8, color="dimgray", va="top")
    for axis in axes:
        axis.imshow(image, extent=(0, width, height, 0))
        axis.set_axis_off()
    return figure, axes


def _draw_boxes(axis: Axes, title: str, boxes: Mapping[str, NDArray[Any]], classes: Sequence[str]) -> None:
    """Of each kind of box, the first MAX_LABEL_COUNT get their class and any score."""
    axis.set_title(title, fontsize=9)
    background = {"facecolor": "black", "alpha": 0.6, "pad": 0.5, "linewidth": 0}
    for kind, rows in boxes.items():
        color, line_style = BOX_STYLES[kind]
        shapes = [Rectangle((x, y), right - x, bottom - y) for x, y, right, bottom in rows["box"].tolist()]
        outlines = PatchCollection(shapes, facecolor="none", edgecolor=color, linestyle=line_style, linewidth=1.3)
        axis.add_collection(outlines, autolim=False)
        for row in rows[:MAX_LABEL_COUNT]:
            score = f" {row['score']:.2f}" if "score" in row.dtype.names else ""
            x, y = row["box"][:2]
            text = format_label(classes[row["label"]], 14) + score
            is_near_top = y < 0.06 * axis.get_ylim()[0]
            alignment = "top" if is_near_top else "bottom"
            axis.text(x, y, text, color=color, size=6, va=alignment, bbox=background, clip_on=True)
