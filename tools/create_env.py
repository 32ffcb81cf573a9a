"""Build a conda environment with py-rattler, for machines with no conda. `make env` runs this."""

import asyncio
import sys
from pathlib import Path

import yaml
from rattler import VirtualPackage, install, solve


async def create_environment(file: Path, prefix: Path) -> None:
    environment = yaml.safe_load(file.read_text())
    channels = [channel for channel in environment["channels"] if channel != "nodefaults"]
    records = await solve(channels, environment["dependencies"], virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(create_environment(Path(sys.argv[1]), Path(sys.argv[2])))
