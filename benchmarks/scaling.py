"""Time and peak memory of commands at a usual size and at ten times that, start-up included. Linux only.

python -m benchmarks.scaling [video] [classes] [--run RUN --images DIR]

`video` runs `predict --draw` on 100 and 1,000 frames. `classes` scores 1,000 and 10,000 images of 1,000 classes.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import cv2
import numpy as np

from dafrcnn_ext.data import read_image
from dafrcnn_ext.data.io.images import find_files
from dafrcnn_ext.data.io.video import DEFAULT_FRAME_RATE, open_video_writer

from .inference import train_run
from .speed import run_in_subprocess
from .wide import measure_command

ROWS = ("video", "classes")
FRAME_COUNTS = (100, 1000)
FRAME_SIZE = (1280, 720)
IMAGE_COUNTS = (1000, 10_000)
CLASS_COUNT = 1000
OBJECTS_PER_IMAGE = 7
DETECTIONS_PER_IMAGE = 100


def write_video(path: Path, images: Path, frame_count: int) -> None:
    """A video that repeats the files in `images`, resized to FRAME_SIZE."""
    with open_video_writer(path, DEFAULT_FRAME_RATE) as write_frame:
        for name in itertools.islice(itertools.cycle(find_files(images)), frame_count):
            write_frame(np.asarray(cv2.resize(read_image(images / name), FRAME_SIZE), np.uint8))


def write_many_classes(directory: Path, image_count: int) -> None:
    """`truth.json` with its images, and `results.json`, in which half of the detections have the right class."""
    generator = np.random.default_rng(0)
    (directory / "truth").mkdir(parents=True)
    cv2.imwrite(str(directory / "blank.jpg"), np.zeros((640, 640, 3), np.uint8))
    images = []
    annotations: list[dict[str, object]] = []
    detections = []
    for index in range(image_count):
        (directory / f"truth/{index}.jpg").hardlink_to(directory / "blank.jpg")
        images.append({"id": index, "file_name": f"{index}.jpg", "width": 640, "height": 640})
        labels = generator.integers(1, CLASS_COUNT + 1, OBJECTS_PER_IMAGE)
        boxes = generator.integers(20, 300, (OBJECTS_PER_IMAGE, 4))
        for label, box in zip(labels.tolist(), boxes.tolist(), strict=True):
            annotations.append({"id": len(annotations), "image_id": index, "category_id": label, "bbox": box})
        rows = generator.integers(OBJECTS_PER_IMAGE, size=DETECTIONS_PER_IMAGE)
        other_labels = generator.integers(1, CLASS_COUNT + 1, len(rows))
        columns = (
            np.where(generator.random(len(rows)) < 0.5, labels[rows], other_labels).tolist(),
            (boxes[rows] + generator.integers(-9, 10, (len(rows), 4))).tolist(),
            generator.random(len(rows)).round(4).tolist(),
        )
        for label, box, score in zip(*columns, strict=True):
            detections.append({"image_id": index, "category_id": label, "bbox": box, "score": score})
    categories = [{"id": label, "name": f"class {label}"} for label in range(1, CLASS_COUNT + 1)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (directory / "truth.json").write_text(json.dumps(coco))
    (directory / "results.json").write_text(json.dumps(detections))


def print_row(name: str, arguments: list[str], directory: Path) -> None:
    seconds, memory = measure_command(["-m", "dafrcnn_cli", *arguments], directory)
    print(f"{name:32} {seconds:6.1f} s {memory:5.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=ROWS, help="by default, all")
    parser.add_argument("--run", type=Path, help="by default, one is trained on generated images")
    parser.add_argument("--images", type=Path, help="a directory of images for --run")
    args = parser.parse_args()
    if args.run and not args.images:
        parser.error("--run needs --images")
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch)
        if "video" in (args.rows or ROWS):
            run = (args.run or run_in_subprocess(train_run, directory)).absolute()
            for count in FRAME_COUNTS:
                write_video(directory / f"{count}.mp4", args.images or directory / "clear/test", count)
                outputs = ["--out", f"{count}.json", "--draw", f"{count}-drawn.mp4"]
                print_row(f"predict, {count} frames", ["predict", str(run), f"{count}.mp4", *outputs], directory)
        for count in IMAGE_COUNTS if "classes" in (args.rows or ROWS) else ():
            run_in_subprocess(write_many_classes, directory / str(count), count)
            arguments = ["eval", "results.json", "truth.json"]
            print_row(f"eval, {count} images", arguments, directory / str(count))


if __name__ == "__main__":
    main()
