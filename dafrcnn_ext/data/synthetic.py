"""A generated clear-to-fog pair of domains, for the demo and the tests."""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

CLASSES = ("disc", "square", "triangle")


def write_fog_pair(directory: Path, train: int = 200, test: int = 100, side: int = 128, seed: int = 0) -> None:
    """Write `clear` and `fog` under `directory`, each with `train.json` and `test.json` and their image directories."""
    generator = np.random.default_rng(seed)
    for domain in ("clear", "fog"):
        for split, count in (("train", train), ("test", test)):
            (directory / domain / split).mkdir(parents=True, exist_ok=True)
            images = []
            annotations: list[dict[str, Any]] = []
            for index in range(1, count + 1):
                scene, objects = _draw_scene(generator, side)
                pixels = _add_fog(generator, scene) if domain == "fog" else scene
                pixels = (pixels + generator.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8)
                (directory / domain / split / f"{index:04}.png").write_bytes(cv2.imencode(".png", pixels)[1].tobytes())
                images.append({"id": index, "file_name": f"{index:04}.png", "width": side, "height": side})
                annotations += [{"image_id": index, "category_id": label + 1, "bbox": box} for label, box in objects]
            coco = {
                "images": images,
                "annotations": [
                    item | {"id": key, "area": item["bbox"][2] ** 2, "iscrowd": 0}
                    for key, item in enumerate(annotations, 1)
                ],
                "categories": [{"id": key, "name": name} for key, name in enumerate(CLASSES, 1)],
            }
            (directory / domain / f"{split}.json").write_text(json.dumps(coco))


def _draw_scene(generator: np.random.Generator, side: int) -> tuple[NDArray[np.float32], list[tuple[int, list[int]]]]:
    """Bright shapes on mottled ground, at most one in each cell of a 3x3 grid, and their labels and boxes."""
    scene = generator.uniform(40, 110, 3).astype(np.float32) + 25 * _generate_smooth_noise(generator, side, 12)
    cell = side // 3
    objects = []
    for cell_index in generator.permutation(9)[: generator.integers(2, 6)].tolist():
        label = int(generator.integers(len(CLASSES)))
        size = int(generator.integers(cell // 2, cell)) | 1
        x, y = (cell * np.array(divmod(cell_index, 3)) + generator.integers(0, cell - size + 1, 2)).tolist()
        colour = generator.uniform(110, 255, 3).tolist()
        half = size // 2
        right = x + size - 1
        bottom = y + size - 1
        if CLASSES[label] == "disc":
            cv2.circle(scene, (x + half, y + half), half, colour, cv2.FILLED)
        elif CLASSES[label] == "square":
            cv2.rectangle(scene, (x, y), (right, bottom), colour, cv2.FILLED)
        else:
            cv2.fillConvexPoly(scene, np.array([(x + half, y), (right, bottom), (x, bottom)]), colour)
        objects.append((label, [x, y, size, size]))
    return scene, objects


def _add_fog(generator: np.random.Generator, scene: NDArray[np.float32]) -> NDArray[np.float32]:
    """The usual scattering model: an uneven fraction of the scene is transmitted, and the rest is airlight."""
    transmission = (generator.uniform(0.15, 0.3) + 0.04 * _generate_smooth_noise(generator, len(scene), 4)).clip(
        0.08, 1
    )
    return cv2.GaussianBlur(scene, (0, 0), 1) * transmission + generator.uniform(190, 225) * (1 - transmission)


def _generate_smooth_noise(generator: np.random.Generator, side: int, patches: int) -> NDArray[np.float32]:
    noise = generator.uniform(-1, 1, (patches, patches)).astype(np.float32)
    return np.asarray(cv2.resize(noise, (side, side), interpolation=cv2.INTER_CUBIC), np.float32)[:, :, None]
