"""The report's charts."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..analysis.emd import Distance
from ..analysis.error_analysis import ErrorAnalysis
from ..data.class_names import match_class_names
from ..evaluation import Matches
from .evidence import Evidence
from .experiments import Experiment
from .text import format_label

# A chart shows the most frequent classes, up to this many.
MAX_CLASS_COUNT = 10


def select_frequent_classes(counts: Sequence[int]) -> list[int]:
    """The labels of the MAX_CLASS_COUNT largest nonzero `counts`, in ascending order."""
    labels = np.argsort(np.negative(counts), kind="stable")[:MAX_CLASS_COUNT].tolist()
    return sorted(label for label in labels if counts[label])


def plot_precision_recall(matches_by_model: Mapping[str, Matches], class_name: str) -> Figure:
    """One class's curve for each model."""
    figure, axis = _create_chart(format_label(class_name), "Recall", "Precision")
    for matches in matches_by_model.values():
        (label,) = match_class_names([class_name], matches.classes)
        recall, precision = matches.compute_curve(label) if label >= 0 else (np.empty(0), np.empty(0))
        axis.step([0, *recall, *recall[-1:]], [*precision[:1], *precision, 0], where="pre")
    axis.set(xlim=(0, 1), ylim=(0, 1.02))
    _add_legend(axis, list(matches_by_model))
    return figure


def plot_threshold_curves(name: str, analysis: ErrorAnalysis, rate: str) -> Figure:
    """`rate` ("Precision", "Recall" or "F1") of each class against the score threshold."""
    figure, axis = _create_chart(format_label(name), "Score threshold", rate)
    curves = list(analysis.curves.values())
    labels = select_frequent_classes([curve.object_count for curve in curves])
    for label in labels:
        axis.step(curves[label].scores, getattr(curves[label], rate.lower()), where="post")
    axis.set(xlim=(0, 1), ylim=(0, 1.02))
    _add_legend(axis, [analysis.dataset.classes[label] for label in labels])
    return figure


def plot_confusion_matrix(name: str, analysis: ErrorAnalysis) -> Figure:
    """The counts, each colored by its share of its row."""
    figure, axis = _create_chart(format_label(name), "Detected as", "Labelled as")
    matrix = analysis.confusion_matrix
    labels = select_frequent_classes((matrix.sum(axis=0) + matrix.sum(axis=1))[:-1].tolist())
    counts = matrix[np.ix_([*labels, -1], [*labels, -1])]
    fractions = counts / matrix[[*labels, -1]].sum(axis=1, keepdims=True).clip(1)
    axis.imshow(fractions, cmap="Blues", aspect="auto", vmin=0, vmax=1)
    for row, column in np.argwhere(counts).tolist():
        color = "white" if fractions[row, column] > 0.5 else "black"
        axis.text(column, row, str(counts[row, column]), color=color, size=8, ha="center", va="center")
    names = [*(analysis.dataset.classes[label] for label in labels), "(nothing)"]
    _set_class_ticks(axis, names, names)
    return figure


def plot_history(experiments: Sequence[Experiment], key: str) -> Figure:
    """One logged value over each experiment's first run. A discriminator's accuracy comes with the line of chance."""
    figure, axis = _create_chart(format_label(key, 40), "Step", "")
    logged = {f"C{index}": each for index, each in enumerate(experiments) if key in each.runs[0].history}
    for color, experiment in logged.items():
        steps, values = np.array(sorted(experiment.runs[0].history[key].items())).T
        axis.plot(steps, values, color=color, marker="o" if len(steps) < 10 else "", linewidth=1.2)
    _add_legend(axis, [experiment.name for experiment in logged.values()])
    if key.startswith("domain_accuracy"):
        axis.axhline(0.5, color="gray", linestyle=":")
        axis.set_ylim(0, 1.02)
    return figure


def plot_flow(name: str, distance: Distance) -> Figure:
    """The ground distances as colors, and the optimal flow as dots."""
    figure, axis = _create_chart(format_label(name), "Target class", "Source class")
    figure.colorbar(axis.imshow(distance.distances, cmap="YlGnBu", aspect="auto", vmin=0))
    rows, columns = np.nonzero(distance.flow)
    axis.scatter(columns, rows, 300 * distance.flow[rows, columns], "orangered")
    _set_class_ticks(axis, list(distance.target_boxes), list(distance.source_boxes))
    return figure


def plot_embedding(evidence: Evidence) -> Figure:
    """The objects' features on their two principal axes: a color for each class, and a marker for each domain."""
    figure, axis = _create_chart(format_label(evidence.name), "", "")
    features = np.concatenate([domain.features for domain in evidence.domains])
    center = features.mean(axis=0)
    subsample = features[:: len(features) // 500 + 1] - center
    directions = np.resize(np.linalg.svd(subsample, full_matrices=False)[2], (2, len(center)))
    counts = np.bincount(np.concatenate([domain.labels for domain in evidence.domains]))
    colors = {label: f"C{index}" for index, label in enumerate(select_frequent_classes(counts.tolist()))}
    handles = [Line2D([], [], color=color, linewidth=5) for color in colors.values()]
    names = [evidence.classes[label] for label in colors]
    for domain in evidence.domains:
        marker = "o" if domain.sample.role == "source" else "x"
        step = len(domain.labels) // 1000 + 1
        point_colors = [colors.get(label, "lightgray") for label in domain.labels[::step].tolist()]
        x, y = directions @ (domain.features[::step] - center).T
        axis.scatter(x, y, 12, point_colors, marker=marker, alpha=0.6, linewidths=0.8)
        handles.append(Line2D([], [], color="black", marker=marker, linestyle=""))
        names.append(domain.sample.role)
    axis.set(xticks=[], yticks=[])
    figure.legend(handles, [format_label(name, 14) for name in names], loc="outside right center", fontsize=7)
    return figure


def _create_chart(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure((4.2, 3.1), layout="constrained")
    axis = figure.subplots()
    axis.set_title(title, fontsize=10)
    axis.set_xlabel(x_label, fontsize=8)
    axis.set_ylabel(y_label, fontsize=8)
    axis.tick_params(labelsize=8)
    return figure, axis


def _add_legend(axis: Axes, names: Sequence[str]) -> None:
    axis.legend(list(axis.lines), [format_label(name) for name in names], fontsize=7)


def _set_class_ticks(axis: Axes, column_names: Sequence[str], row_names: Sequence[str]) -> None:
    for side, names, rotation in ((axis.xaxis, column_names, 30), (axis.yaxis, row_names, 0)):
        labels = [format_label(name, 14) for name in names] if len(names) <= 2 * MAX_CLASS_COUNT else []
        side.set_ticks(range(len(labels)), labels, rotation=rotation, horizontalalignment="right")
