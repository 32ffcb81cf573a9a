"""From the state dict in a checkpoint of any origin to one with a model's own keys."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..modeling import get_bottom_up

type StateDict = dict[str, Tensor]

# What DistributedDataParallel, torch.compile and wrapper modules put before each key.
_WRAPPER_PREFIX = re.compile(r"^((module|model|_orig_mod)\.)+")
# Layers that no detector needs: training-only heads, FPN levels on top of the others, and an ImageNet classifier.
_OPTIONAL_LAYER = re.compile(r"^alignment\.|^backbone\.top_block\.|\.stem\.fc\.")


def extract_tensors(entry: Mapping[str, Any]) -> StateDict:
    """The arrays of `entry`, or of the state dict nested in it, as tensors and without wrapper prefixes."""
    for key in ("model", "module", "state_dict"):
        if isinstance(entry.get(key), Mapping):
            return extract_tensors(entry[key])
    return {
        _WRAPPER_PREFIX.sub("", str(key)): torch.as_tensor(value)
        for key, value in entry.items()
        if isinstance(value, Tensor | np.ndarray)
    }


def is_detector(weights: StateDict) -> bool:
    """Whether `weights` has ROI heads, and not only a backbone."""
    return any(key.startswith("roi_heads.") for key in weights)


def list_bottom_up_keys(model: nn.Module) -> set[str]:
    """The keys of the parameters of the network under the FPN."""
    return {key for key, _ in get_bottom_up(model.backbone).named_parameters(_get_bottom_up_name(model))}


def match_key_suffixes(weights: StateDict, model: nn.Module) -> StateDict:
    """Rename `weights`, whose keys are suffixes of `model`'s. Unmatched keys are put under the bottom-up network.

    Detectron2's own matching drops a tensor of another shape with a warning. Here it stays, so that it is refused.
    """
    suffix_by_key = {}
    for key in model.state_dict():
        suffixes = (key.split(".", depth)[-1] for depth in range(key.count(".")))
        if suffix := next(filter(weights.__contains__, suffixes), None):
            suffix_by_key[key] = suffix
    prefix = _get_bottom_up_name(model)
    unmatched = {f"{prefix}.{key}": weights[key] for key in weights.keys() - suffix_by_key.values()}
    return unmatched | {key: weights[suffix] for key, suffix in suffix_by_key.items()}


def list_surplus_keys(unexpected_keys: Iterable[str], model: nn.Module) -> list[str]:
    """Those `unexpected_keys` that are layers inside a module of `model`: the weights are of a deeper network.

    A whole stage or head that `model` lacks is no surplus, since the others compute the same without it.
    """
    modules = dict(model.named_modules())
    bottom_up = re.escape(_get_bottom_up_name(model))
    # timm's feature extractors hold their stages directly, or in a container of their `model`.
    stage_container = re.compile(rf"|roi_heads|{bottom_up}(\.extractor(\.model(\.\w+)?)?)?")
    surplus_keys = []
    for key in unexpected_keys:
        parent = key
        while parent not in modules:
            parent = parent.rpartition(".")[0]
        if key.endswith(".weight") and not _OPTIONAL_LAYER.search(key) and not stage_container.fullmatch(parent):
            surplus_keys.append(key)
    return sorted(surplus_keys)


def _get_bottom_up_name(model: nn.Module) -> str:
    bottom_up = get_bottom_up(model.backbone)
    return next(name for name, module in model.named_modules() if module is bottom_up)
