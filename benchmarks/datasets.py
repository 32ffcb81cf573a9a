"""Time and peak memory of reading 10,000 and 100,000 images' labels, with ten boxes each. Linux only.

The images are empty files: this is the reading of labels, which is all that `load_coco_json` does too.
The files are in memory, about 1 GB of it, so that the disk is not what is measured.
"""

import json
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import pycocotools.coco  # noqa: F401 (so that load_coco_json is not charged for importing it)
from detectron2.data.datasets import load_coco_json

from dafrcnn_ext.data.registry import read_dataset

NAMES = [f"class{number}" for number in range(80)]


def write_datasets(root: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for directory in ("images", "labels", "Annotations"):
        (root / directory).mkdir()
    images = []
    annotations: list[dict[str, object]] = []
    for index in range(count):
        rows = list(
            zip(
                generator.integers(80, size=10).tolist(),
                generator.uniform(1, 300, (10, 4)).round(2).tolist(),
                strict=True,
            )
        )
        (root / f"images/{index}.jpg").touch()
        images.append({"id": index, "file_name": f"{index}.jpg", "width": 640, "height": 640})
        for label, box in rows:
            ids = {"id": len(annotations), "image_id": index, "category_id": label + 1}
            annotations.append(ids | {"bbox": box, "area": round(box[2] * box[3]), "iscrowd": 0})
        lines = [f"{label} " + " ".join(f"{value / 640:.6f}" for value in box) for label, box in rows]
        (root / f"labels/{index}.txt").write_text("\n".join(lines))
        objects = "".join(
            f"<object><name>{NAMES[label]}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
            f"<xmax>{x + width:.2f}</xmax><ymax>{y + height:.2f}</ymax></bndbox></object>"
            for label, (x, y, width, height) in rows
        )
        (root / f"Annotations/{index}.xml").write_text(f"<annotation>{objects}</annotation>")
    categories = [{"id": key, "name": name} for key, name in enumerate(NAMES, 1)]
    (root / "coco.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    (root / "classes.txt").write_text("\n".join(NAMES))


def read_memory_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_reader(reader: str, root: Path) -> str:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read_memory_megabytes("VmRSS")
    start = time.perf_counter()
    if reader == "load_coco_json":
        records = load_coco_json(str(root / "coco.json"), str(root / "images"), "benchmark")
        boxes = sum(len(record["annotations"]) for record in records)
    else:
        boxes = len(read_dataset(f"{root}:format={reader}").objects)
    seconds = time.perf_counter() - start
    return f"{reader:15} {boxes:9,} boxes {seconds:6.2f} s {read_memory_megabytes('VmHWM') - before:6.0f} MB"


def main() -> None:
    # A process for each task, so that none inherits another's memory.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for count in (10_000, 100_000):
            with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
                pool.apply(write_datasets, (Path(directory), count))
                for reader in ("load_coco_json", "coco", "voc", "yolo"):
                    print(pool.apply(measure_reader, (reader, Path(directory))), flush=True)


if __name__ == "__main__":
    main()
