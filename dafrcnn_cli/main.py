"""The command group."""

import importlib
import pkgutil
from collections import Counter
from pathlib import Path

import click

from .common import enter_library


class _StrictGroup(click.Group):
    """Refuses a second value for an option that takes one. Click would keep the last in silence."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command:
            context = click.Context(command, ctx, name, resilient_parsing=True)
            _, _, parameters = command.make_parser(context).parse_args(list(arguments))
            for option, count in Counter(parameters).items():
                if count > 1 and isinstance(option, click.Option) and not (option.multiple or option.is_flag):
                    raise click.UsageError(f"{option.opts[0]} takes one value; got {count}.", context)
        return name, command, arguments


@click.group(cls=_StrictGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="dafrcnn-ext")
@click.option(
    "--import",
    "modules",
    multiple=True,
    metavar="MODULE",
    help="Import this module or .py file first, for its datasets, models and config keys. May be repeated.",
)
def main(modules: tuple[str, ...]) -> None:
    """Adapt a Faster R-CNN from labelled images of one domain to unlabelled images of another.

    A DATASET is a registered name or a path; PATH:SPLIT names one split. A RUN is the --out of `dafrcnn adapt`.
    """
    if modules:
        with enter_library():
            from dafrcnn_ext.workflows.arguments import import_user_modules

            import_user_modules(modules)


for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
    if module.name not in ("__main__", "main"):
        for member in vars(importlib.import_module(f".{module.name}", __package__)).values():
            if isinstance(member, click.Command):
                main.add_command(member)
