"""Config keys, how presets, methods and overrides combine, and which combinations are refused."""

from .defaults import add_da_config, find_device
from .loading import compose_config, flatten_config, load_config, method_file, preset_file, register_config, set_length
from .rules import check_config, get_burn_in_steps, is_alignment_enabled, is_self_training_enabled
from .stock_trainer import check_stock_trainer

__all__ = [
    "add_da_config",
    "check_config",
    "check_stock_trainer",
    "compose_config",
    "find_device",
    "flatten_config",
    "get_burn_in_steps",
    "is_alignment_enabled",
    "is_self_training_enabled",
    "load_config",
    "method_file",
    "preset_file",
    "register_config",
    "set_length",
]
