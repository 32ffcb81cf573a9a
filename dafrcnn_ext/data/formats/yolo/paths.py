"""Resolve the paths in a YOLO dataset's settings, which are often those of another machine."""

import os
from collections.abc import Mapping
from pathlib import Path


def locate_entry(entry: str, root: Path) -> Path | None:
    """Return `entry` under `root`, without as many leading directories as it takes to exist."""
    return next(filter(os.path.exists, _list_candidates(entry, root)), None)


def locate_splits(splits: Mapping[str, list[str]], root: Path, base: str) -> dict[str, list[Path | None]]:
    """Return the path of each entry of each split, or None where it does not exist.

    Args:
        root: the directory of the settings file.
        base: Ultralytics' `path`. If it does not exist, its last directories are tried under `root`, then `root`.
    """
    entries = [entry for split_entries in splits.values() for entry in split_entries]
    bases = [root / _normalize(base), *_list_candidates(base, root), root, root.parent / _normalize(base)]
    relative_entries = [_normalize(entry) for entry in entries if not entry.startswith(("/", ".."))]
    directory = next(
        (path for path in bases if any(map(os.path.exists, (path / entry for entry in relative_entries)))), root
    )
    paths = {entry: locate_entry(entry, directory) for entry in entries}

    def is_mistaken(entry: str) -> bool:
        """Return whether dropping directories made `entry` overlap an entry that it does not overlap as written."""
        path = paths[entry]
        if path is None or path == directory / _normalize(entry):
            return False
        return any(
            _is_overlapping(path, other_path) and not _is_overlapping(Path(_normalize(entry)), Path(_normalize(other)))
            for other, other_path in paths.items()
            if other_path
        )

    return {split: [None if is_mistaken(entry) else paths[entry] for entry in splits[split]] for split in splits}


def _normalize(entry: str) -> str:
    return os.path.expanduser(entry.replace("\\", "/"))  # noqa: PTH111 (never raises)


def _list_candidates(entry: str, root: Path) -> list[Path]:
    parts = _normalize(entry).split("/")
    tails = [root.joinpath(*parts[start:]) for start in range(1, len(parts)) if any(parts[start:])]
    # Roboflow writes ../train/images for train/images, so the dataset's own directory comes before its parent.
    inside = [root.joinpath(*(part for part in parts if part != ".."))] if parts[0] == ".." else []
    return [*inside, root / "/".join(parts), *tails]


def _is_overlapping(first: Path, second: Path) -> bool:
    return first.is_relative_to(second) or second.is_relative_to(first)
