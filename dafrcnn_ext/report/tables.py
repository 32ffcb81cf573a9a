"""The scores of experiments as one table, in CSV, Markdown and LaTeX."""

import csv
import io
import re
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from ..analysis.scoring import BASELINE, ORACLE, Evaluation
from ..files import check_output_file, write_output_text
from .experiments import Experiment, collect_test_sets
from .text import escape_control_characters

# A row maps each column's name to its value. The standard deviation of "AP50" is in "SD", that of column X in "SD X".
type Table = list[dict[str, Any]]

TABLE_SUFFIXES = (".csv", ".md", ".tex")
_TEXT_COLUMNS = ("Method", "Test set")
# A spreadsheet evaluates a cell that starts with one of these.
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def build_table(experiments: Sequence[Experiment]) -> Table:
    """One row per test set and experiment, with means and standard deviations over the seeds. None where undefined.

    With experiments named BASELINE and ORACLE, each row has its share of the gap in AP50 between those two.
    """
    test_sets = collect_test_sets(experiments)
    scores = [
        {name: list(map(_flatten_scores, evaluations)) for name, evaluations in test_set.evaluations.items()}
        for test_set in test_sets
    ]
    columns = dict.fromkeys(key for by_name in scores for seeds in by_name.values() for key in seeds[0])
    table = []
    for test_set, by_name in zip(test_sets, scores, strict=True):
        ap50 = {name: statistics.mean(seed["AP50"] for seed in seeds) for name, seeds in by_name.items()}
        gap = ap50[ORACLE] - ap50[BASELINE] if ORACLE in ap50 and BASELINE in ap50 else 0
        for experiment in (experiment for experiment in experiments if experiment.name in by_name):
            row: dict[str, Any] = {"Method": experiment.name, "Test set": test_set.name, "Seeds": len(experiment.runs)}
            for column in columns:
                row[column], row[_get_sd_column(column)] = compute_statistics(by_name[experiment.name], column)
                if column == "AP50":
                    row["Gap closed %"] = 100 * (row[column] - ap50[BASELINE]) / gap if gap > 0 else None
            seconds, _ = compute_statistics([run.results for run in experiment.runs], "train_seconds")
            table.append(row | {"Minutes": seconds and seconds / 60, "Steps": experiment.steps})
    unused = {"Test set"} if len(test_sets) == 1 else set()
    if all(row["Gap closed %"] is None for row in table):
        unused.add("Gap closed %")
    return [{column: value for column, value in row.items() if column not in unused} for row in table]


def format_table(table: Table, style: str, columns: Sequence[str] | None = None) -> str:
    """`table`, or only its `columns`, as mean ± SD in tabulate's `style`. In Markdown and LaTeX, names stay text."""
    names = [name for name in table[0] if name.split()[0] != "SD" and (columns is None or name in columns)]

    def format_text(text: str) -> str:
        line = escape_control_characters(text)
        return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", line) if style == "pipe" else line

    def format_cell(row: Mapping[str, Any], name: str) -> str:
        return (
            format_text(row[name]) if name in _TEXT_COLUMNS else format_mean(row[name], row.get(_get_sd_column(name)))
        )

    cells = [[format_cell(row, name) for name in names] for row in table]
    alignments = ["left" if name in _TEXT_COLUMNS else "right" for name in names]
    text = tabulate(cells, list(map(format_text, names)), style, disable_numparse=True, colalign=alignments)
    if style != "latex_booktabs":
        return text
    # LaTeX would take a row's leading "[" or "*" for an argument of the line break before it.
    return re.sub(r"(?m)^ (?=[\[*])", " {}", text).replace("±", r"$\pm$")


def format_mean(mean: float | None, deviation: float | None = None) -> str:
    """A table's cell, such as "61.2 ± 0.8"."""
    if mean is None:
        return "-"
    return str(mean) if isinstance(mean, int) else f"{mean:.1f}" + ("" if deviation is None else f" ± {deviation:.1f}")


def check_table_files(stem: Path) -> None:
    """Raise `UserError` if `write_tables` would replace a file that it may not."""
    for suffix in TABLE_SUFFIXES:
        check_output_file(Path(f"{stem}{suffix}"))


def write_tables(table: Table, stem: Path) -> None:
    """Write `stem` with each of TABLE_SUFFIXES. The CSV file is not rounded."""
    buffer = io.StringIO()
    rows = [list(table[0]), *(row.values() for row in table)]
    csv.writer(buffer).writerows(map(_escape_csv_cell, row) for row in rows)
    texts = [buffer.getvalue(), *(format_table(table, style) + "\n" for style in ("pipe", "latex_booktabs"))]
    for suffix, text in zip(TABLE_SUFFIXES, texts, strict=True):
        write_output_text(Path(f"{stem}{suffix}"), text)


def _flatten_scores(evaluation: Evaluation) -> dict[str, float]:
    scores = evaluation.scores
    flat = {key: scores[key] for key in ("AP50", "AP", "AP75", "APs", "APm", "APl") if key in scores}
    flat |= {f"Mask {key}": scores["segm"][key] for key in ("AP50", "AP") if "segm" in scores}
    flat |= {f"AP50 {name}": value for name, value in scores["per_class"].items()}
    return flat | {f"AP {name}": value for name, value in scores.get("per_class_AP", {}).items()}


def compute_statistics(seeds: Sequence[Mapping[str, Any]], key: str) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation of `key`, if every seed has it."""
    if not all(key in seed for seed in seeds):
        return None, None
    values = [seed[key] for seed in seeds]
    return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None


def _get_sd_column(column: str) -> str:
    return "SD" if column == "AP50" else f"SD {column}"


def _escape_csv_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = escape_control_characters(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
