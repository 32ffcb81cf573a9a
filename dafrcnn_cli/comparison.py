"""The command that trains and compares several methods."""

from pathlib import Path
from typing import Any

import click

from .common import (
    DIRECTORY,
    class_map_option,
    config_option,
    enter_library,
    json_option,
    overrides_argument,
    preset_option,
    print_json,
    source_option,
    target_option,
)

_PRINTED_COLUMNS = ("Method", "Test set", "Seeds", "AP50", "Gap closed %", "AP", "Minutes", "Steps")


@click.command()
@source_option
@target_option
@click.option(
    "--eval",
    "test",
    multiple=True,
    required=True,
    metavar="DATASET",
    help="Labelled images to score on. May be repeated.",
)
@click.option(
    "--oracle", multiple=True, metavar="DATASET", help="The target with its labels, for the oracle's row alone."
)
@click.option(
    "--method",
    "methods",
    multiple=True,
    default=["auto"],
    metavar="M",
    help="METHOD, FILE.yaml (on top of auto) or METHOD+FILE.yaml. May be repeated, or a list with commas.",
    show_default=True,
)
@click.option("--controls", is_flag=True, help="Add auto with no target, trained on the source and on --oracle.")
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True, help="How many, from seed 0.")
@preset_option
@config_option
@click.option("--out", required=True, type=DIRECTORY, metavar="DIR", help="Where the runs and the tables go.")
@class_map_option
@json_option
@overrides_argument
def compare(out: Path, overlays: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    """Train methods with several seeds beside source-only, and tabulate them. Run it again to resume or add to it."""
    with enter_library():
        from dafrcnn_ext.report.tables import format_table
        from dafrcnn_ext.workflows.compare import compare

        table = compare(out=out, configs=overlays, **options)
    if as_json:
        print_json({"rows": table})
        return
    columns = [name for name in table[0] if name in _PRINTED_COLUMNS or name.startswith("AP50 ")]
    click.echo(f"{format_table(table, 'simple', columns)}\n\nWrote table.md, table.csv and table.tex in {out}.")
