"""A contact sheet of a dataset's images with their boxes."""

import math

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ..data import Dataset, read_image
from ..data.io.drawing import draw_boxes
from ..errors import UserError
from .text import format_label

CELL_SIDE = 480


def draw_dataset_sheet(dataset: Dataset, count: int = 12) -> Figure:
    """Up to `count` images, spread evenly over the dataset, with the boxes as they were read."""
    readable = np.flatnonzero(dataset.sizes.all(axis=1))
    shown = readable[np.linspace(0, len(readable) - 1, min(count, len(readable))).round().astype(int)].tolist()
    columns = min(4, max(1, len(shown)))
    rows = max(1, math.ceil(len(shown) / columns))
    figure = Figure((4.4 * columns, 4 * rows), layout="constrained")
    for number, index in enumerate(shown, 1):
        try:
            image = Image.fromarray(read_image(dataset.path(index)))
        except (UserError, OSError):  # already among the dataset's errors
            continue
        scale = CELL_SIDE / max(image.size)
        objects = dataset.get_objects(index).copy()
        objects["box"] *= scale
        small = image.resize((math.ceil(image.width * scale), math.ceil(image.height * scale)))
        axis = figure.add_subplot(rows, columns, number)
        axis.imshow(draw_boxes(np.asarray(small), objects, dataset.classes))
        axis.set_title(format_label(dataset.files[index], 56), fontsize=8)
        axis.set_axis_off()
    return figure
