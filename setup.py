import re
from pathlib import Path

from setuptools import find_packages, setup

# Read as text: importing the package needs Detectron2, which a build environment lacks.
(VERSION,) = re.findall(r'__version__ = "(.+)"', Path("dafrcnn_ext/__init__.py").read_text("utf-8"))

setup(
    name="dafrcnn-ext",
    version=VERSION,
    description="Domain-adaptive Faster R-CNN for Detectron2",
    license="Apache-2.0",
    python_requires=">=3.13",
    packages=find_packages(include=["dafrcnn_ext*", "dafrcnn_cli*"]),
    package_data={"dafrcnn_ext": ["configs/**/*.yaml", "report/*.html", "py.typed"]},
    # Detectron2 is needed too, but is not on PyPI: see docs/install.md.
    # Each lower bound is the oldest release that the test suite has passed with.
    install_requires=[
        "click>=8.5",
        "filelock>=4.2",
        "fvcore>=0.1.5.post20221221",
        "imagecodecs>=2026.3.6",
        "jinja2>=3.1.6",
        "lxml>=6.1.3",
        "matplotlib>=3.11.2",
        "msgspec>=0.22",
        "numpy>=2.3.5",
        "opencv-python-headless>=4.13",
        "pillow>=12.3",
        "pillow-heif>=1.3",
        "pot>=0.9.6.post1",
        "pycocotools>=2.0.11",
        "pyyaml>=6.0.3",
        "safetensors>=0.7",
        "scipy>=1.18.1",
        "tabulate>=0.10",
        "tensorboard>=2.20",
        "tifffile>=2026.9.20",
        "timm>=1.0.27",
        "torch>=2.9.1,<2.16",  # 2.16 has no torch.jit.script, which fvcore and Detectron2 call on import
        "torchvision>=0.25",
        "tqdm>=4.70.1",
    ],
    extras_require={"onnx": ["onnx>=1.20", "onnxruntime>=1.24.2", "onnxscript>=0.5.6.dev20251031"]},
    entry_points={"console_scripts": ["dafrcnn = dafrcnn_cli.main:main"]},
)
