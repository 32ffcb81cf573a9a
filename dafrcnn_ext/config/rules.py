"""Settings that make no sense, alone or together, each with its reason."""

import re

import torch
from detectron2.config import CfgNode

from ..errors import ConfigError
from .loading import flatten_config

CHOICES = {
    "MODEL.PRECISION": ("auto", "float32", "bfloat16", "float16"),
    "SOLVER.OPTIMIZER": ("SGD", "AdamW", "Muon"),
    "TEST.METRIC": ("coco", "voc07"),
    "INPUT.PIXEL_MAPPING": ("robust", "min-max"),
    "INPUT.FORMAT": ("RGB", "BGR"),
    "DATALOADER.SAMPLER_TRAIN": ("TrainingSampler", "RepeatFactorTrainingSampler"),
}
COUNTS = (
    *(f"SOLVER.{key}" for key in ("MAX_ITER", "IMS_PER_BATCH", "CHECKPOINT_PERIOD", "CHECKPOINTS_KEPT", "ACCUMULATE")),
    *(f"SPECTRUM.{key}" for key in ("EPOCHS", "BATCH_SIZE", "REPEATS", "CROPS_PER_CLASS", "CROP_SIZE")),
    "TEACHER.CHECKS",
    "TEACHER.ROUNDS",
    "INPUT.MOSAIC",
    "TEST.DETECTION_GROWTH",
)
MIN_TILE_SIZE = 32
NORM_GROUP_COUNT = 32  # fixed by Detectron2
FRACTIONS = (
    *(f"INPUT.{key}" for key in ("FSDR.PROBABILITY", "DISTORTION", "TARGET_COLOURS", "INVERSION", "CLASS_BALANCE")),
    *(
        f"TEACHER.{key}"
        for key in (
            "MEMORY",
            "BURN_IN",
            "THRESHOLD",
            "POSITIVE_RATIO",
            "DOUBT",
            "TOLERANCE",
            "HARD_NEGATIVE_FRACTION",
            "PASTE_FRACTION",
            "TARGET_FRACTION",
        )
    ),
    "DA.RAMP",
    "DATASETS.SITE_BALANCE",
)
UNSIGNED = (
    "DA.",
    "DATASETS.",
    "TEACHER.",
    "FIT.",
    "INPUT.",
    "SOLVER.TARGET_IMS_PER_BATCH",
    "SOLVER.BASE_LR",
    "SOLVER.TRUNK_LR_FACTOR",
)


def is_alignment_enabled(cfg: CfgNode) -> bool:
    """Whether a discriminator or a custom loss is on, so that each step needs target images."""
    return bool(cfg.DA.CUSTOM_LOSSES) or any(cfg.DA[name].ENABLED for name in ("IMAGE", "INSTANCE", "LOCAL", "GLOBAL"))


def is_self_training_enabled(cfg: CfgNode) -> bool:
    """Whether the teacher labels target images. Without any, a method that would is left with its other parts."""
    return bool(cfg.TEACHER.SELF_TRAIN and cfg.DATASETS.TARGET)


def get_burn_in_steps(cfg: CfgNode) -> int:
    """How many steps come before the first that the teacher labels. With no source, none does."""
    return round(cfg.TEACHER.BURN_IN * cfg.SOLVER.MAX_ITER) if cfg.DATASETS.TRAIN else 0


def check_config(cfg: CfgNode) -> None:
    """Raise `UserError` for the first setting that cannot work."""
    values = flatten_config(cfg)
    for key, choices in CHOICES.items():
        if values[key] not in choices:
            raise ConfigError(f"{key} is '{values[key]}', but must be one of {', '.join(choices)}.")
    for key in COUNTS:
        if values[key] < 1:
            raise ConfigError(f"{key} is {values[key]}, but must be at least 1.")
    for key in FRACTIONS:
        if not 0 <= values[key] <= 1:
            raise ConfigError(f"{key} is {values[key]}, but must be from 0 to 1.")
    for key, special_values in (("INPUT.TILE_SIZE_TRAIN", (0,)), ("INPUT.TILE_SIZE_TEST", (-1, 0))):
        if (value := values.pop(key)) < MIN_TILE_SIZE and value not in special_values:
            raise ConfigError(
                f"{key} must be {', '.join(map(str, special_values))} or at least {MIN_TILE_SIZE} pixels; got {value}."
            )
    for key, value in values.items():
        if key.startswith(UNSIGNED) and isinstance(value, int | float) and value < 0:
            raise ConfigError(f"{key} is {value}, but cannot be negative.")
    for key in ("INPUT.FSDR.RINGS", "SPECTRUM.GROUPS"):
        if not all(map(_is_ring_span, values[key])):
            raise ConfigError(f"{key} takes [first, last] pairs of rings from 0 to 63, such as [[0, 1], [32, 63]].")
    for key in ("MODEL.KEYPOINT_ON", "MODEL.LOAD_PROPOSALS", "TEST.PRECISE_BN.ENABLED"):
        if values[key]:
            raise ConfigError(f"{key} is not supported. Set it to False.")

    da = cfg.DA
    model = cfg.MODEL
    fsdr = cfg.INPUT.FSDR
    on_gpu = model.DEVICE.startswith("cuda")
    refusals = [
        (
            da.CCR.ENABLED and not da.ICR.ENABLED,
            "DA.CCR needs DA.ICR.ENABLED: it compares each region's class with ICR's prediction for the image.",
        ),
        (
            da.CCR.ENABLED and not da.INSTANCE.ENABLED,
            "DA.CCR needs DA.INSTANCE.ENABLED: it only weighs the instance discriminator's loss.",
        ),
        (
            da.CONSISTENCY.ENABLED and not (da.IMAGE.ENABLED and da.INSTANCE.ENABLED),
            "DA.CONSISTENCY needs DA.IMAGE.ENABLED and DA.INSTANCE.ENABLED: it compares those two discriminators.",
        ),
        (fsdr.LEARN_RINGS and not fsdr.ENABLED, "INPUT.FSDR.LEARN_RINGS needs INPUT.FSDR.ENABLED."),
        (fsdr.REFERENCES and not fsdr.ENABLED, "INPUT.FSDR.REFERENCES needs INPUT.FSDR.ENABLED, as in --method fsdr."),
        (
            model.FPN.NORM == "GN" and model.FPN.OUT_CHANNELS % NORM_GROUP_COUNT,
            f"With MODEL.FPN.NORM GN, MODEL.FPN.OUT_CHANNELS must be a multiple of {NORM_GROUP_COUNT}; got "
            f'{model.FPN.OUT_CHANNELS}. Change it, or set MODEL.FPN.NORM "".',
        ),
        (cfg.INPUT.SCALE_JITTER < 1, f"INPUT.SCALE_JITTER must be at least 1; got {cfg.INPUT.SCALE_JITTER}."),
        (
            not cfg.DATASETS.TRAIN
            and cfg.DATASETS.TARGET
            and (is_alignment_enabled(cfg) or not cfg.TEACHER.SELF_TRAIN),
            "With an empty DATASETS.TRAIN, only self-training can use the target. Use auto, or give a --source.",
        ),
        (cfg.TEACHER.SELF_TRAIN and not cfg.TEACHER.ENABLED, "TEACHER.SELF_TRAIN needs TEACHER.ENABLED."),
        (
            cfg.DATASETS.TARGET_LABELLED and is_alignment_enabled(cfg),
            "Labelled target images do not combine with a discriminator, which would call them the source. Use auto.",
        ),
        (
            len(cfg.FIT.STEP_RANGE) != 2 or not 1 <= cfg.FIT.STEP_RANGE[0] <= cfg.FIT.STEP_RANGE[1],
            f"FIT.STEP_RANGE must be [minimum, maximum], such as [750, 3000]; got {cfg.FIT.STEP_RANGE}.",
        ),
        (not 1 <= fsdr.LEARNED_COUNT <= 64, f"INPUT.FSDR.LEARNED_COUNT must be in [1, 64]; got {fsdr.LEARNED_COUNT}."),
        (
            (is_alignment_enabled(cfg) or is_self_training_enabled(cfg) or da.ICR.ENABLED or fsdr.LEARN_RINGS)
            and model.META_ARCHITECTURE == "GeneralizedRCNN",
            "GeneralizedRCNN would ignore the DA switches. Start from a preset, or set MODEL.META_ARCHITECTURE "
            "to DomainAdaptiveRCNN.",
        ),
        (
            not re.fullmatch(r"cpu|cuda(:\d+)?", model.DEVICE),
            f"MODEL.DEVICE is {model.DEVICE}, but must be cpu, cuda, or a GPU's number such as cuda:1.",
        ),
        (on_gpu and not torch.cuda.is_available(), "MODEL.DEVICE is cuda, but PyTorch finds no GPU."),
        (
            model.PRECISION == "float16" and not on_gpu,
            "MODEL.PRECISION float16 needs a GPU. On a CPU use auto, bfloat16 or float32.",
        ),
        (
            model.PRECISION == "float32" and cfg.SOLVER.AMP.ENABLED,
            "SOLVER.AMP.ENABLED asks for mixed precision and MODEL.PRECISION float32 forbids it. Drop one.",
        ),
    ]
    for refused, reason in refusals:
        if refused:
            raise ConfigError(reason)


def _is_ring_span(span: object) -> bool:
    match span:
        case [int(first), int(last)]:
            return 0 <= first <= last < 64
    return False
