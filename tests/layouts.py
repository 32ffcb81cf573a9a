"""The directory layouts in which annotation tools and public datasets store each format."""

from . import writers
from .writers import write_file


def write_label_studio_yolo(root, scene):
    writers.write_yolo_files(root, scene, "images", "labels")
    write_file(root / "notes.json", {"categories": [{"id": 0, "name": "bus"}]})
    return write_file(root / "classes.txt", "\n".join(writers.NAMES) + "\n").parent


def write_labelimg_yolo(root, scene):
    for index, (name, boxes) in enumerate(scene.items()):  # each directory has its own order of classes
        names = writers.NAMES[index % 3 :] + writers.NAMES[: index % 3]
        writers.write_yolo_files(root, {name: boxes}, name, name, names)
        write_file(root / name / "classes.txt", "\n".join(names))
    return root


def write_roboflow_yolo(root, scene):
    writers.write_yolo_files(root, scene, "train/images", "train/labels")
    return write_file(
        root / "data.yaml", f"train: ../train/images\ntest: ../test/images\nnc: 3\nnames: {writers.NAMES}\n"
    ).parent


def write_cvat_ultralytics(root, scene):
    writers.write_yolo_files(root, scene, "images/train", "labels/train")
    write_file(root / "train.txt", "".join(f"data/images/train/{name}.jpg\n" for name in scene))
    return write_file(root / "data.yaml", f"path: .\ntrain: train.txt\nnames: {writers.NAMES}\n")


LAYOUTS = {
    "coco": writers.write_coco,
    "coco 2017": lambda root, scene: writers.write_coco(
        root, scene, "annotations/instances_val2017.json", "val2017"
    ).parents[1],
    "coco cvat": lambda root, scene: writers.write_coco(
        root, scene, "annotations/instances_default.json", "images/default"
    ),
    "coco roboflow": lambda root, scene: writers.write_coco(
        root, scene, "train/_annotations.coco.json", "train"
    ).parents[1],
    "coco label-studio": lambda root, scene: (
        writers.write_coco(root, scene, "result.json", "images", "/data/upload/1/").parent
    ),
    "coco windows": lambda root, scene: writers.write_coco(
        root, scene, "set.json", "images", "C:\\Users\\me\\images\\"
    ),
    "voc": lambda root, scene: writers.write_voc(root, scene, split="default"),
    "voc labelimg": lambda root, scene: writers.write_voc(root, scene, "", ""),
    "voc label-studio": lambda root, scene: writers.write_voc(root, scene, "images"),
    "voc roboflow": lambda root, scene: writers.write_voc(root, scene, "train", "train"),
    "voc annotations-directory": lambda root, scene: writers.write_voc(root, scene) / "Annotations",
    "yolo": writers.write_ultralytics,
    "yolo images-directory": lambda root, scene: writers.write_ultralytics(root, scene) / "images/train",
    "yolo darknet": writers.write_darknet,
    "yolo list": lambda root, scene: writers.write_darknet(root, scene) / "train.txt",
    "yolo label-studio": write_label_studio_yolo,
    "yolo labelimg": write_labelimg_yolo,
    "yolo roboflow": write_roboflow_yolo,
    "yolo cvat": write_cvat_ultralytics,
    "labelme": writers.write_labelme,
    "labelme separate": lambda root, scene: writers.write_labelme(root, scene, "annotations"),
    "label-studio": writers.write_label_studio,
    "label-studio local": lambda root, scene: (
        writers.write_label_studio(root, scene, "/data/local-files/?d=set/images/{}.jpg").parent
    ),
    "label-studio minimal": lambda root, scene: writers.write_label_studio(root, scene, is_minimal=True),
    "cvat": writers.write_cvat,
    "cvat frames": lambda root, scene: writers.write_cvat(root, scene, "") / "annotations.xml",
    "cityscapes": writers.write_cityscapes,
    "cityscapes polygons": lambda root, scene: f"{writers.write_cityscapes(root, scene)}:boxes=polygons",
    "cityscapes foggy": lambda root, scene: f"{writers.write_cityscapes(root, scene)}:fog=0.01",
    "bdd100k": writers.write_bdd100k,
    "bdd100k file": lambda root, scene: writers.write_bdd100k(root, scene) / "labels/det_20/det_train.json",
    "bdd100k 2018": lambda root, scene: writers.write_bdd100k(root, scene, release="bdd100k_labels_images_{}.json"),
    "bdd100k per-image": lambda root, scene: writers.write_bdd100k(root, scene, release=None),
    "kitti": writers.write_kitti,
    "mapillary": writers.write_mapillary,
    "mapillary 1.1": lambda root, scene: writers.write_mapillary(root, scene, ""),
    "synthia": writers.write_synthia,
}
