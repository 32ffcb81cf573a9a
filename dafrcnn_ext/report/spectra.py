"""FSDR's preview sheet, and the plot of its spectrum analysis."""

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T
from matplotlib.figure import Figure

from ..analysis import SpectrumAnalysis
from ..config import check_config
from ..data import load_dataset, read_image
from ..data.loader import seed_numpy
from ..data.transforms.fsdr import FSDR, RING_COUNT, band_pass, expand_ring_spans, group_ring_spans, randomize
from ..data.transforms.fsdr.rings import convert_to_uint8


def format_ring_span(first: int, last: int) -> str:
    """A group of rings, as tables and figures write it."""
    return str(first) if first == last else f"{first}-{last}"


def draw_fsdr_sheet(cfg: CfgNode, image_path: str, count: int) -> Figure:
    """An image at the detector's input size, each of SPECTRUM.GROUPS alone, and `count` randomized versions."""
    check_config(cfg)
    image = read_image(load_dataset(image_path, labels=False).path(0))
    resize = T.ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
    image = resize.get_transform(image).apply_image(image)
    bands = [("Image", image)]
    for first, last in cfg.SPECTRUM.GROUPS:
        band = band_pass(image, range(first, last + 1))
        gain = 1 if first == 0 else max(1, round(96 / max(np.percentile(np.abs(band), 99), 1)))
        title = f"Rings {format_ring_span(first, last)}" + (f", contrast x{gain}" if gain > 1 else "")
        bands.append((title, convert_to_uint8(band * gain + (128 if first else 0))))

    fsdr = FSDR(cfg.INPUT.FSDR.REFERENCES, expand_ring_spans(cfg.INPUT.FSDR.RINGS), image_format="RGB")
    with seed_numpy((max(cfg.SEED, 0),)):
        references = [fsdr.references.draw(image) for _ in range(count)]
    rings = fsdr.rings
    rows = [
        bands,
        [("Reference", reference) for reference in references],
        [("Randomized", randomize(image, reference, rings)) for reference in references],
    ]
    columns = max(map(len, rows))
    aspect = np.clip(image.shape[0] / image.shape[1], 0.3, 2)
    figure = Figure((2.4 * columns, 3 * (2.4 * aspect + 0.3) + 0.4), layout="constrained")
    figure.suptitle(
        f"FSDR in rings {', '.join(format_ring_span(*span) for span in group_ring_spans(rings))} of {RING_COUNT}"
    )
    for axes, row in zip(figure.subplots(3, columns, squeeze=False), rows, strict=True):
        for axis in axes:
            axis.set_axis_off()
        for axis, (title, pixels) in zip(axes, row, strict=False):
            axis.imshow(pixels)
            axis.set_title(title, fontsize=9)
    return figure


def plot_spectrum(analysis: SpectrumAnalysis) -> Figure:
    """Accuracy without each group of rings, as bars from the accuracy with all of them."""
    figure = Figure((7, 4), layout="constrained")
    axis = figure.subplots()
    whole = float(np.mean(analysis.whole))
    for index, (group, repeats) in enumerate(analysis.without.items()):
        axis.bar(index, np.mean(repeats) - whole, bottom=whole, color="C1" if analysis.is_variant(group) else "C0")
        axis.plot([index] * len(repeats), repeats, "k.")
    axis.axhline(whole, color="k", linewidth=1)
    axis.use_sticky_edges = False
    axis.set_xticks(range(len(analysis.without)), [format_ring_span(*group) for group in analysis.without])
    axis.set(xlabel="Rings rejected", ylabel="Accuracy on the other domain (%)")
    axis.set_title("Groups above the line (all rings kept) are variant. Dots are repeats.", fontsize=10)
    return figure
