"""Render a report as one HTML file that needs nothing else."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from ..analysis.error_analysis import ErrorAnalysis
from ..analysis.scoring import Evaluation
from ..files import write_output_text
from .experiments import SharedTestSet
from .figures import check_figure_file, render_figure, save_figure
from .sections import PageFigure, build_accuracy_section
from .tables import compute_statistics, format_mean
from .text import escape_control_characters
from .verdict import describe_accuracy

FILE_DPI = 200
_PHOTOGRAPH_KINDS = ("heatmaps", "class-maps", "panels")


def render_page(template_name: str, **context: Any) -> str:
    """The HTML of a template of this package. Every string in `context` is shown as text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dafrcnn_ext.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.filters |= {"figure_uri": _encode_figure, "image_uri": _encode_image, "mean": _format_statistics}
    return environment.get_template(template_name).render(context)


def write_evaluation_page(name: str, results: Sequence[tuple[Evaluation, ErrorAnalysis]], path: Path) -> None:
    """Write the page about the detector `name`, with a section for each test set."""
    sections = [
        build_accuracy_section(SharedTestSet(evaluation.spec, {name: [evaluation]}), {name: analysis})
        for evaluation, analysis in results
    ]
    verdict = [f"On {evaluation.spec}, {describe_accuracy(name, [evaluation])}" for evaluation, _ in results]
    write_output_text(path, render_page("evaluation.html", names=[name], verdict=verdict, accuracy=sections))


def save_page_figures(figures: Iterable[PageFigure], directory: Path, image_format: str) -> None:
    """Save each figure as KIND-N.`image_format`, or none if one would replace a user's file."""
    counts = Counter[str]()
    paths = {}
    for kind, _, figure in figures:
        counts[kind] += 1
        paths[directory / f"{kind}-{counts[kind]}.{image_format}"] = figure
    for path in paths:
        check_figure_file(path)
    for path, figure in paths.items():
        save_figure(figure, path, FILE_DPI)


def _encode_figure(figure: PageFigure) -> str:
    image_format = "jpeg" if figure.kind in _PHOTOGRAPH_KINDS else "png"
    return _format_data_uri(render_figure(figure.figure, image_format), image_format)


def _encode_image(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "jpeg", quality=85)
    return _format_data_uri(buffer.getvalue(), "jpeg")


def _format_data_uri(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _format_statistics(seeds: Iterable[Mapping[str, Any]], key: str) -> str:
    return format_mean(*compute_statistics(list(seeds), key))
