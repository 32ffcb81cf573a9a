"""The names of a dataset's splits."""

from collections import defaultdict
from collections.abc import Iterable

# The splits that suit each use of a dataset, best first.
TRAINING_SPLITS = ("train", "training", "trainval")
TESTING_SPLITS = ("val", "valid", "validation", "test", "testing")
SPLITS = TRAINING_SPLITS + TESTING_SPLITS
_SYNONYMS = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}


def normalize_split_name(name: str) -> str:
    """Return "val" for "Validation" and "val2017", and likewise for the other splits."""
    name = name.lower().rstrip("0123456789_")
    return _SYNONYMS.get(name, name)


def group_by_split(files: Iterable[str]) -> dict[str, list[str]]:
    """Return `files` by the directory in their path that is named for a split. Empty if any is in no such directory."""
    splits = defaultdict(list)
    for name in files:
        split = next((part for part in name.split("/")[:-1] if normalize_split_name(part) in SPLITS), None)
        if split is None:
            return {}
        splits[split].append(name)
    return splits
