"""The papers' datasets, by name, under $DETECTRON2_DATASETS. `datasets/README.md` shows the same layouts."""

import os
from functools import partial
from pathlib import Path

from detectron2.data import DatasetCatalog

from .registry import Domain

# What goes into each directory.
DOWNLOADS = {
    "cityscapes": "leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip, and for fog "
    "leftImg8bit_trainvaltest_foggy.zip, from www.cityscapes-dataset.com",
    "bdd100k": "the 100k images and their detection labels from bdd-data.berkeley.edu",
    "VOC2007": "VOCdevkit/VOC2007 of the trainval archive from host.robots.ox.ac.uk/pascal/VOC",
    "VOC2012": "VOCdevkit/VOC2012 of the trainval archive from host.robots.ox.ac.uk/pascal/VOC",
    "clipart": "clipart.zip from github.com/naoto0804/cross-domain-detection",
    "watercolor": "watercolor.zip from github.com/naoto0804/cross-domain-detection",
    "sim10k": "VOC2012/JPEGImages and VOC2012/Annotations of the 10k set from fcav.engin.umich.edu",
    "kitti": "data_object_image_2.zip and data_object_label_2.zip from www.cvlibs.net/datasets/kitti",
    "synthia": "RGB and GT of SYNTHIA-RAND-CITYSCAPES from synthia-dataset.net",
    "mapillary_vistas": "the research edition from www.mapillary.com/dataset/vistas",
}

# Each directory's own names for Cityscapes' classes.
_CLASS_MAPS = {
    "bdd100k": {"pedestrian": "person", "motor": "motorcycle", "bike": "bicycle", "van": "car", "caravan": "car"},
    "synthia": {"pedestrian": "person"},
    "mapillary_vistas": {"bicyclist": "rider", "motorcyclist": "rider", "other rider": "rider"},
}

BENCHMARKS = {
    "da_cityscapes_train": "cityscapes:train,format=cityscapes",
    "da_cityscapes_val": "cityscapes:val,format=cityscapes",
    "da_foggy_train": "cityscapes:train,format=cityscapes,fog=0.02",
    "da_foggy_val": "cityscapes:val,format=cityscapes,fog=0.02",
    "da_foggy_all_train": "cityscapes:train,format=cityscapes,fog=all",
    "da_foggy_all_val": "cityscapes:val,format=cityscapes,fog=all",
    "da_bdd100k_daytime_train": "bdd100k:train,format=bdd100k,timeofday=daytime",
    "da_bdd100k_daytime_val": "bdd100k:val,format=bdd100k,timeofday=daytime",
    "da_bdd100k_val": "bdd100k:val,format=bdd100k",
    "da_voc07_trainval": "VOC2007:trainval,format=voc,origin=1",
    "da_voc12_trainval": "VOC2012:trainval,format=voc,origin=1",
    # One of its images has another size than its annotation states. The papers' code uses the image's.
    "da_clipart1k": "clipart:all,format=voc,size=image",
    "da_watercolor_train": "watercolor:train,format=voc",
    "da_watercolor_test": "watercolor:test,format=voc",
    "da_sim10k": "sim10k:all,format=voc",
    "da_kitti": "kitti:training,format=kitti",
    "da_synthia": "synthia:format=synthia",
    "da_mapillary_val": "mapillary_vistas:validation,format=mapillary",
}


def register_benchmarks() -> None:
    """Add the benchmarks to Detectron2's catalog. No file is touched until one is used."""
    for name, spec in BENCHMARKS.items():
        directory = spec.partition(":")[0]
        advice = f"{name} needs {DOWNLOADS[directory]}, unpacked in $DETECTRON2_DATASETS/{directory}."
        DatasetCatalog.register(
            name, Domain(name, partial(_resolve_spec, spec), _CLASS_MAPS.get(directory, {}), advice)
        )


def _resolve_spec(spec: str) -> str:
    return str(Path(os.getenv("DETECTRON2_DATASETS", "datasets")).expanduser().absolute() / spec)
