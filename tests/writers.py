"""Write one small set of labelled images in each format, as its specification or tool lays it out.

A scene maps an image's stem to its boxes, each (class, left, top, right, bottom) in whole pixels.
"""

import json
from urllib.parse import quote
from xml.sax.saxutils import escape

import cv2
import numpy as np
from PIL import Image

WIDTH = 96
HEIGHT = 64
SCENE = {"a": [("car", 0, 0, 30, 20), ("bus", 40, 30, 96, 64)], "b": [("bicycle", 5, 6, 7, 8)], "c": []}
NAMES = ["bus", "car", "bicycle"]


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        path.write_bytes(cv2.imencode(".png", content)[1].tobytes())
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return path


def write_photo(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(list("/".join(path.parts[-4:]).encode()))  # no image is a copy of another
    Image.fromarray(generator.integers(0, 255, (HEIGHT, WIDTH, 3), np.uint8)).save(path)
    return path


def convert_to_scene(dataset):
    """A dataset as a scene, with its boxes sorted."""
    scene = {}
    for index, name in enumerate(dataset.files):
        rows = [
            (dataset.classes[row["label"]].lower(), *row["box"].round(2).tolist()) for row in dataset.get_objects(index)
        ]
        scene[name.rpartition("/")[2].rpartition(".")[0].partition("_")[0]] = sorted(rows)
    return scene


def sort_scene(scene):
    return {name: sorted(boxes) for name, boxes in scene.items()}


def write_coco(root, scene, file="labels.json", images="labels", prefix=""):
    content = {"images": [], "annotations": [], "categories": [{"id": 7 * i, "name": n} for i, n in enumerate(NAMES)]}
    for key, (name, boxes) in enumerate(scene.items()):
        write_photo(root / images / f"{name}.jpg")
        content["images"].append({"id": 3 * key, "file_name": f"{prefix}{name}.jpg", "width": WIDTH, "height": HEIGHT})
        content["annotations"] += [
            {"image_id": 3 * key, "category_id": 7 * NAMES.index(label), "bbox": [x, y, right - x, bottom - y]}
            for label, x, y, right, bottom in boxes
        ]
    return write_file(root / file, content)


def format_voc_xml(boxes, filename):
    objects = "".join(
        f"<object><name>{escape(label)}</name><difficult>0</difficult><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>\n"
        for label, x, y, right, bottom in boxes
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation>\n<filename>{filename}</filename>{size}\n{objects}</annotation>\n"


def write_voc(root, scene, images="JPEGImages", labels="Annotations", split=None):
    for name, boxes in scene.items():
        write_photo(root / images / f"{name}.jpg")
        write_file(root / labels / f"{name}.xml", format_voc_xml(boxes, f"{name}.jpg"))
    if split:
        write_file(root / f"ImageSets/Main/{split}.txt", "\n".join(scene))
        write_file(root / f"ImageSets/Main/car_{split}.txt", "\n".join(f"{name} -1" for name in scene))
    return root


def write_yolo_files(root, scene, images, labels, names=NAMES):
    for name, boxes in scene.items():
        write_photo(root / images / f"{name}.jpg")
        lines = [
            f"{names.index(label)} {(x + right) / 2 / WIDTH:.6f} {(y + bottom) / 2 / HEIGHT:.6f} "
            f"{(right - x) / WIDTH:.6f} {(bottom - y) / HEIGHT:.6f}\n"
            for label, x, y, right, bottom in boxes
        ]
        write_file(root / labels / f"{name}.txt", "".join(lines))


def write_ultralytics(root, scene):
    write_yolo_files(root, scene, "images/train", "labels/train")
    write_file(
        root / "data.yaml", "path: /elsewhere/set\ntrain: images/train\nnames:\n  0: bus\n  1: car\n  2: bicycle\n"
    )
    return root


def write_darknet(root, scene):
    """As CVAT exports it."""
    write_yolo_files(root, scene, "obj_train_data", "obj_train_data")
    write_file(root / "obj.names", "\n".join(NAMES))
    write_file(root / "obj.data", "classes = 3\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n")
    write_file(root / "train.txt", "".join(f"data/obj_train_data/{name}.jpg\n" for name in scene))
    return root


def write_labelme(root, scene, labels=""):
    for name, boxes in scene.items():
        write_photo(root / f"{name}.jpg")
        shapes = [
            {"label": label, "points": [[right, y], [x, bottom]], "group_id": None, "shape_type": "rectangle"}
            for label, x, y, right, bottom in boxes
        ]
        image = {"imagePath": f"{name}.jpg", "imageData": None, "imageHeight": HEIGHT, "imageWidth": WIDTH}
        write_file(root / labels / f"{name}.json", {"version": "5.5.0", "shapes": shapes} | image)
    return root


def make_label_studio_result(label, x, y, right, bottom, **changes):
    value = {"x": 100 * x / WIDTH, "y": 100 * y / HEIGHT, "rotation": 0, "rectanglelabels": [label]}
    value |= {"width": 100 * (right - x) / WIDTH, "height": 100 * (bottom - y) / HEIGHT}
    return {"from_name": "label", "original_width": WIDTH, "original_height": HEIGHT, "value": value | changes}


def write_label_studio(root, scene, url="/data/upload/3/0a1b2c3d-{}.jpg", is_minimal=False):
    tasks = []
    for key, (name, boxes) in enumerate(scene.items()):
        write_photo(root / f"images/{name}.jpg")
        data = {"image": url.format(quote(name))}
        results = [make_label_studio_result(*box) for box in boxes]
        minimal = data | {"annotation_id": key + 1, "label": [result["value"] for result in results]}
        full = {"data": data, "annotations": [{"completed_by": 1, "result": results}]}
        tasks.append({"id": key} | (minimal if is_minimal else full))
    return write_file(root / "project-3.json", tasks)


def format_cvat_xml(images):
    """`images` holds (attributes, shapes) as XML text."""
    labels = "".join(f"<label><name>{name}</name></label>" for name in NAMES)
    body = "".join(f'<image {head} width="{WIDTH}" height="{HEIGHT}">{shapes}</image>\n' for head, shapes in images)
    return f"<annotations><meta><task><labels>{labels}</labels></task></meta>\n{body}</annotations>"


def write_cvat(root, scene, suffix=".jpg"):
    images = []
    for name, boxes in scene.items():
        write_photo(root / f"images/{name}.jpg")
        shapes = "".join('<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(*box) for box in boxes)
        images.append((f'name="{name}{suffix}"', shapes))
    return write_file(root / "annotations.xml", format_cvat_xml(images)).parent


def write_cityscapes(root, scene, split="train"):
    for name, boxes in scene.items():
        frame = f"{split}/{name}/{name}_000000_000019"
        write_photo(root / f"leftImg8bit/{frame}_leftImg8bit.png")
        for level in ("0.005", "0.01", "0.02"):
            write_photo(root / f"leftImg8bit_foggy/{frame}_leftImg8bit_foggy_beta_{level}.png")
        objects = [{"label": "road", "polygon": [[0, 0], [9, 0], [9, 9]]}]
        objects += [
            {"label": label, "polygon": [[x, y], [right - 1, y], [x, bottom - 1]]}
            for label, x, y, right, bottom in boxes
        ]
        write_file(
            root / f"gtFine/{frame}_gtFine_polygons.json", {"imgHeight": HEIGHT, "imgWidth": WIDTH, "objects": objects}
        )
        mask = np.full((HEIGHT, WIDTH), 7, np.uint16)
        for index, (label, x, y, right, bottom) in enumerate(boxes):
            class_id = {"car": 26, "bus": 28, "bicycle": 33}[label.removesuffix("group")]
            mask[y:bottom, x:right] = class_id if label.endswith("group") else 1000 * class_id + index
        write_file(root / f"gtFine/{frame}_gtFine_instanceIds.png", mask)
    return root


def write_bdd100k(root, scene, split="train", release="det_20/det_{}.json"):
    frames = []
    for index, (name, boxes) in enumerate(scene.items()):
        write_photo(root / f"images/100k/{split}/{name}.jpg")
        labels = [{"category": "lane", "poly2d": [{"vertices": [[0, 0]]}]}]
        labels += [
            {"category": label, "box2d": {"x1": x, "y1": y, "x2": right - 1, "y2": bottom - 1}}
            for label, x, y, right, bottom in boxes
        ]
        attributes = {"timeofday": "night" if index == 1 else "daytime"}
        frames.append({"name": f"{name}.jpg", "attributes": attributes} | ({"labels": labels} if boxes else {}))
        if release is None:
            single = {"name": name, "attributes": attributes, "frames": [{"objects": labels}]}
            write_file(root / f"labels/100k/{split}/{name}.json", single)
    if release:
        write_file(root / "labels" / release.format(split), frames)
    return root


def write_kitti(root, scene):
    write_photo(root / "testing/image_2/z.png")
    for name, boxes in scene.items():
        write_photo(root / f"training/image_2/{name}.png")
        rows = [(label.title(), *corners) for label, *corners in boxes] + [("DontCare", 1, 1, 9, 9)]
        lines = [
            "{} 0.00 0 -1.5 {:.2f} {:.2f} {:.2f} {:.2f} 1.6 1.6 3.6 -0.6 1.7 46.7 -1.5\n".format(*row) for row in rows
        ]
        write_file(root / f"training/label_2/{name}.txt", "".join(lines))
    return root


def _paint_masks(boxes, numbers):
    classes, instances = np.zeros((2, HEIGHT, WIDTH), np.uint16)
    for index, (label, x, y, right, bottom) in enumerate(boxes):
        classes[y:bottom, x:right] = numbers[label]
        instances[y:bottom, x:right] = index
    return classes, instances


def write_mapillary(root, scene, version="v1.2"):
    labels = [{"readable": name.title(), "instances": name != "road"} for name in ["road", *NAMES]]
    write_file(root / (f"config_{version}.json" if version else "config.json"), {"labels": labels})
    write_photo(root / "testing/images/z.jpg")
    for name, boxes in scene.items():
        write_photo(root / f"validation/images/{name}.jpg")
        classes, instances = _paint_masks(boxes, {label: number for number, label in enumerate(NAMES, 1)})
        write_file(root / "validation" / version / f"instances/{name}.png", classes * 256 + instances)
    return root


def write_synthia(root, scene):
    for name, boxes in scene.items():
        write_photo(root / f"RGB/{name}.png")
        classes, instances = _paint_masks(boxes, {"car": 8, "bicycle": 11, "bus": 19})
        write_file(root / f"GT/LABELS/{name}.png", np.dstack([np.zeros_like(classes), instances * 300, classes]))
    return root
