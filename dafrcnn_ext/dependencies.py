"""Explain why Detectron2 cannot be imported. pip cannot check it, because Detectron2 is not on PyPI."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec

from .errors import get_first_line


@contextmanager
def require_detectron2() -> Iterator[None]:
    """Around the first import of Detectron2: replace a failure with a one-line `ImportError` named "detectron2"."""
    if not find_spec("detectron2"):
        raise ModuleNotFoundError(
            "dafrcnn-ext needs Detectron2, which is not on PyPI. Run `conda install -c conda-forge detectron2`, or see "
            "docs/install.md.",
            name="detectron2",
        )
    try:
        import torch  # noqa: F401  # first, so that the warning filters that it adds are kept

        with warnings.catch_warnings():
            # Detectron2 and fvcore call this deprecated function on import, which no user can change.
            warnings.filterwarnings("ignore", "`torch.jit.script`")
            yield
    except (AttributeError, ImportError, OSError, RuntimeError) as error:  # a removed function, or an ABI mismatch
        raise ImportError(
            f"Detectron2 cannot be imported with torch {version('torch')} ({get_first_line(error)}). It needs "
            "torch<2.16, in the version that Detectron2 and torchvision were built for: see docs/install.md.",
            name="detectron2",
        ) from None
