"""Commands that show what adaptation did."""

from pathlib import Path

import click

from .common import (
    DIRECTORY,
    FILE,
    class_map_option,
    enter_library,
    json_option,
    overrides_argument,
    print_json,
    print_table,
)


@click.command()
@click.argument("run")
@click.option("--source", required=True, metavar="DATASET", help="Labelled images, or class directories.")
@click.option("--target", required=True, metavar="DATASET", help="The same, or images with no labels.")
@click.option("--limit", type=click.IntRange(1), help="Use a fixed sample of this many images of each.")
@class_map_option
@json_option
@overrides_argument
def distance(
    run: str,
    source: str,
    target: str,
    limit: int | None,
    class_map: tuple[str, ...],
    as_json: bool,
    overrides: tuple[str, ...],
) -> None:
    """The Earth Mover's Distance between two domains, in the features of RUN or of timm://NAME."""
    with enter_library():
        from dafrcnn_ext import distance

        result = distance(run, source, target, limit, class_map, overrides)
    if as_json:
        print_json(result.as_json())
        return
    click.echo(f"EMD {result.emd:.4g}, or {result.normalized:.3f} of the mean feature norm.")
    if result.target_from_detections:
        click.echo("The target has no labels, so its objects are the model's confident detections.")
    rows = [[name, boxes, result.per_class.get(name)] for name, boxes in result.source_boxes.items()]
    print_table(rows, ["Class", "Source objects", "Distance to the target's"], ".3f")
    click.echo()
    rows = [
        [f"{start} -> {end}", result.flow[row, column], result.distances[row, column]]
        for row, start in enumerate(result.source_boxes)
        for column, end in enumerate(result.target_boxes)
        if result.flow[row, column] > 1e-9
    ]
    print_table(rows, ["Flow", "Share", "Distance"], ".3f")


@click.command()
@click.argument("runs", nargs=-1, required=True, type=DIRECTORY, metavar="RUN...")
@click.option("--out", required=True, type=FILE, metavar="FILE.html", help="The page to write.")
@click.option("--source", metavar="DATASET", help="[default: the runs' own]")
@click.option("--target", metavar="DATASET", help="[default: the runs' own]")
@click.option(
    "--eval",
    "test",
    multiple=True,
    metavar="DATASET",
    help="Score every run on this. May be repeated.  [default: keep their scores]",
)
@click.option("--figures", type=DIRECTORY, metavar="DIR", help="Also save each figure here.")
@click.option("--figure-format", type=click.Choice(["png", "pdf", "svg"]), default="png", show_default=True)
def report(
    runs: tuple[Path, ...],
    out: Path,
    source: str | None,
    target: str | None,
    test: tuple[str, ...],
    figures: Path | None,
    figure_format: str,
) -> None:
    """Write a page that says whether adaptation helped, and a table of scores.

    Include a source-only run to compare with.
    """
    with enter_library():
        from dafrcnn_ext.report import write_report

        verdict = write_report(runs, out, source, target, test, figures, figure_format)
    click.echo("\n".join([*verdict, f"Wrote {out}."]))
