import json
import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dafrcnn_ext import UserError
from dafrcnn_ext.data import check_dataset, load_dataset
from dafrcnn_ext.data.formats.coco import write_coco
from dafrcnn_ext.data.formats.splits import TESTING_SPLITS, TRAINING_SPLITS

from . import writers
from .conftest import SHARED
from .layouts import LAYOUTS
from .writers import SCENE, convert_to_scene, sort_scene, write_file


@st.composite
def generate_scenes(draw):
    """Each box keeps to its own strip, so that masks can hold them all."""

    def draw_box(strip):
        x, right = sorted(draw(st.sets(st.integers(32 * strip, 32 * strip + 32), min_size=2, max_size=2)))
        y, bottom = sorted(draw(st.sets(st.integers(0, writers.HEIGHT), min_size=2, max_size=2)))
        return draw(st.sampled_from(writers.NAMES)), x, y, right, bottom

    names = draw(st.sets(st.sampled_from(["a", "b c", "été", "0001", "v1.2"]), min_size=1, max_size=3))
    return {name: [draw_box(strip) for strip in draw(st.sets(st.integers(0, 2)))] for name in sorted(names)}


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=5)
@given(generate_scenes())
def test_every_layout_reads_back_the_same_boxes(layout, scene):
    with tempfile.TemporaryDirectory() as directory:
        dataset = load_dataset(str(LAYOUTS[layout](Path(directory, "données"), scene)))
        assert (dataset.format, convert_to_scene(dataset)) == (layout.split()[0], sort_scene(scene))
        converted = Path(directory, "out/converted.json")
        write_coco(dataset.rebase_root(converted.parent), dataset.objects, converted)
        assert convert_to_scene(load_dataset(str(converted))) == sort_scene(scene)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_without_labels_only_the_images_are_read(layout, tmp_path):
    spec = str(LAYOUTS[layout](tmp_path, SCENE))
    dataset = load_dataset(spec + {"mapillary": ":validation"}.get(layout.split()[0], ""), False, TRAINING_SPLITS)
    assert convert_to_scene(dataset) == {name: [] for name in SCENE}


@pytest.mark.parametrize(
    "layout",
    ["coco roboflow", "voc", "yolo", "yolo darknet", "labelme", "label-studio local", "cvat", "bdd100k", "kitti"],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_among_hidden_files_read_the_same(layout, encoding, tmp_path):
    spec = str(LAYOUTS[layout](tmp_path, SCENE))
    for file in [file for file in tmp_path.rglob("*.*") if file.suffix not in (".jpg", ".png")]:
        file.write_text(file.read_text() + "\n\n", encoding, newline="\r\n")
    for file in list(tmp_path.rglob("*.*")):
        file.with_name(f"._{file.name}").write_bytes(b"\0\5\26\7")
        file.with_name(".DS_Store").write_bytes(b"\0")
    assert convert_to_scene(load_dataset(spec)) == sort_scene(SCENE)


@pytest.mark.skipif(not (SHARED / "formats").is_dir(), reason="needs the published samples")
@pytest.mark.parametrize("sample", ["voc-labelimg", "yolo-ultralytics", "yolo-darknet"])
def test_published_samples(sample):
    expected = json.loads((SHARED / "formats/expected.json").read_text())[sample]
    if points := expected.get("single_point_boxes"):  # kept, as one pixel each
        expected["classes"]["RBC"] += points
    dataset = load_dataset(str(SHARED / "formats" / sample))
    assert (len(dataset), dataset.count_boxes_by_class()) == (expected["images"], expected["classes"])


def write_splits(kind, root):
    first = {"a": SCENE["a"]}
    second = {"b": SCENE["b"]}
    if kind == "coco":
        writers.write_coco(root, first, "train.json", "train")
        writers.write_coco(root, second, "val.json", "val")
    elif kind == "voc":
        writers.write_voc(root, first, split="train")
        writers.write_voc(root, second, split="val")
    elif kind == "yolo":
        writers.write_ultralytics(root, first)
        writers.write_yolo_files(root, second, "images/val", "labels/val")
        write_file(root / "data.yaml", f"train: images/train\nval: [images/val]\nnames: {writers.NAMES}")
    else:
        getattr(writers, f"write_{kind}")(root, first, "train")
        getattr(writers, f"write_{kind}")(root, second, "val")
    return str(root)


@pytest.mark.parametrize("kind", ["coco", "voc", "yolo", "cityscapes", "bdd100k"])
def test_splits(kind, tmp_path):
    root = write_splits(kind, tmp_path)
    assert convert_to_scene(load_dataset(root)) == sort_scene({"a": SCENE["a"], "b": SCENE["b"]})
    assert list(convert_to_scene(load_dataset(f"{root}:val", prefer=TRAINING_SPLITS))) == ["b"]
    for prefer, name in ((TRAINING_SPLITS, "a"), (TESTING_SPLITS, "b")):
        dataset = load_dataset(root, prefer=prefer)
        assert (list(convert_to_scene(dataset)), "split" in dataset.notes[0]) == ([name], True)
    with pytest.raises(UserError, match=r"no split 'dev'\. Its splits are train, val"):
        load_dataset(f"{root}:dev")


def test_two_kinds_of_labels_need_a_choice(tmp_path):
    writers.write_voc(tmp_path, SCENE, "", "")
    writers.write_yolo_files(tmp_path, {"a": SCENE["b"]}, "", "")
    write_file(tmp_path / "classes.txt", "\n".join(writers.NAMES))
    with pytest.raises(UserError, match="voc and yolo"):
        load_dataset(str(tmp_path))
    assert len(load_dataset(f"{tmp_path}:format=voc").objects) == 3
    assert len(load_dataset(f"{tmp_path}:format=yolo,unlabelled=skip").objects) == 1
    assert len(load_dataset(str(tmp_path), labels=False)) == 3
    with pytest.raises(UserError, match="no option 'fog'"):
        load_dataset(f"{tmp_path}:format=voc,fog=1")


def test_fog_levels_crowds_and_the_daytime_filter(tmp_path):
    root = writers.write_cityscapes(tmp_path / "city", {"a": [("cargroup", 0, 0, 9, 9), ("car", 9, 9, 20, 20)]})
    assert [name[-8:] for name in load_dataset(f"{root}:fog=0.02").files] == ["0.02.png"]
    assert load_dataset(f"{root}:fog=all").objects["crowd"].tolist() == [True, False] * 3
    assert list(
        convert_to_scene(load_dataset(f"{writers.write_bdd100k(tmp_path / 'bdd', SCENE)}:timeofday=daytime"))
    ) == ["a", "c"]


def test_voc_as_tools_write_it(tmp_path):
    writers.write_voc(tmp_path, {"a": [], "b": [], "c": []})
    writers.write_photo(tmp_path / "JPEGImages/unlabelled.jpg")
    writers.write_photo(tmp_path / "SegmentationClass/a.png")
    hand = "<part><name>hand</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>3</xmax><ymax>3</ymax></bndbox></part>"
    box = "<bndbox><ymax>20.5</ymax><xmax> 10 </xmax><xmin>0</xmin><ymin>3.25</ymin></bndbox>"
    item = f"<object>{hand}<name>\n Café </name><difficult>1</difficult>{box}</object>"
    text = f'<?xml version="1.0" encoding="ISO-8859-1"?><annotation><filename>b.jpg</filename>{item}</annotation>'
    (tmp_path / "Annotations/a.xml").write_text(text, "latin-1")
    (tmp_path / "Annotations/c.xml").rename(tmp_path / "Annotations/renamed.xml")
    dataset = load_dataset(str(tmp_path))
    assert convert_to_scene(dataset) == {"a": [("café", 0, 3.25, 10, 20.5)], "b": [], "c": []}
    assert dataset.objects["difficult"].all()
    assert "1 images have no .xml file" in dataset.notes[0]


def test_yolo_polygons_scores_keypoints_and_odd_names(tmp_path):
    writers.write_ultralytics(tmp_path, {"a": []})
    write_file(tmp_path / "data.yaml", "train: images/train\nnames: [no, 007]")
    write_file(tmp_path / "labels/train/a.txt", "0 0 0 0.5 0 0.25 0.5\n1.0\t0.5 0.5 1 1 0.93\n")
    write_file(tmp_path / "labels/train/lost.txt", "0 0.5 0.5 1 1")
    dataset = load_dataset(str(tmp_path))
    assert convert_to_scene(dataset) == {"a": [("007", 0, 0, 96, 64), ("no", 0, 0, 48, 32)]}
    assert "lost.txt" in dataset.notes[0]
    write_file(tmp_path / "data.yaml", "train: images/train\nnames: [no]\nkpt_shape: [1, 2]")
    write_file(tmp_path / "labels/train/a.txt", "0 0.5 0.5 1 1 0.1 0.1")
    assert convert_to_scene(load_dataset(str(tmp_path))) == {"a": [("no", 0, 0, 96, 64)]}


def test_boxes_are_clipped_or_dropped_and_counted(tmp_path):
    scene = {"a": [("car", -5, 10, 200, 20), ("car", 9, 9, 9, 20), ("car", 100, 0, 120, 9), ("bus", 1, 2, 3, 4)]}
    dataset = load_dataset(str(writers.write_coco(tmp_path, scene)))
    assert convert_to_scene(dataset) == {"a": [("bus", 1, 2, 3, 4), ("car", 0, 10, 96, 20)]}
    assert ["1 of 4" in dataset.notes[0], "2 of 4" in dataset.notes[1]] == [True, True]


LAUGHS = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(10))
ALIASES = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("layout", "file", "old", "new", "reason"),
    [
        ("coco", "labels.json", '"image_id": 3', '"image_id": 99', "image id 99"),
        ("coco", "labels.json", '"category_id": 7', '"category_id": 8', "category id 8"),
        ("coco", "labels.json", '"bus"', '" "', "a class with no name"),
        ("coco", "labels.json", '"id": 3', '"id": 0', "id 0 more than once"),
        ("coco", "labels.json", '"bbox": [0, 0, 30, 20]', '"bbox": [0, 0]', r"annotations\[0\].bbox"),
        ("coco", "labels.json", '"width": 96', '"width": 192', "is 96x64, but its labels are for 192x64"),
        ("coco", "labels.json", "b.jpg", "gone.jpg", "gone.jpg is missing"),
        ("coco", "labels.json", ".jpg", ".gif", "are not in"),
        ("coco", "labels.json", "]}", "", "not a COCO file"),
        ("coco", "labels.json", '{"images"', '{"x": ' + "[" * 10**5 + '"images"', "nested too deeply"),
        ("voc", "Annotations/a.xml", "</annotation>", "", "a.xml is not valid XML"),
        ("voc", "Annotations/a.xml", "<xmax>30", "<xmax>30,5", "line 3 of .*a.xml should have numbers"),
        ("voc", "Annotations/a.xml", "<xmax>30", "<xmax>nan", "NaN"),
        ("voc", "Annotations/a.xml", "<name>car</name>", "", "needs a <name>"),
        (
            "voc",
            "Annotations/a.xml",
            "<annotation>",
            f'<!DOCTYPE a [<!ENTITY e0 "ha">{LAUGHS}]><annotation>&e10;',
            "a.xml",
        ),
        (
            "voc",
            "Annotations/a.xml",
            "<annotation>",
            '<!DOCTYPE a [<!ENTITY e SYSTEM "b.xml">]><annotation>&e;',
            "entities",
        ),
        ("voc", "Annotations/a.xml", "<size>", "<a>" * 10**4, "a.xml is not valid XML"),
        ("yolo", "labels/train/b.txt", "2 ", "3 ", "Line 1 of .*b.txt has class 3"),
        ("yolo", "labels/train/b.txt", "0.062500", "6", "in pixels"),
        ("yolo", "labels/train/b.txt", "0.062500 ", "", "has 4 numbers"),
        ("yolo", "labels/train/b.txt", ".", ",", "a point for decimals"),
        ("yolo", "data.yaml", "  1:", "  5:", "no gaps"),
        ("yolo", "data.yaml", "images/train", "pictures", "pictures, which does not exist"),
        ("yolo", "data.yaml", "names:", ALIASES + "names: *a12\nother:", "not a YOLO dataset file"),
        ("yolo darknet", "obj.names", "bus\n", "bus\n\n", "Line 2 of .* is empty"),
        ("yolo label-studio", "classes.txt", "bicycle\n", "", "has class 2"),
        ("coco", "labels.json", '"annotations"', '"annotation"', 'top-level key "annotations"'),
        ("coco", "labels.json", "b.jpg", "a.jpg", "lists the image a.jpg 2 times"),
        ("coco", "labels.json", '"bbox"', '"iscrowd": 1, "bbox"', "All 3 boxes .* are crowds"),
        ("voc", "Annotations/a.xml", "object>", "item>", "outside any <object>"),
        ("yolo", "data.yaml", "names:", "x: " + "[" * 100 + "]" * 100 + "\nnames:", "the limit is 100 levels"),
        ("labelme", "a.json", "rectangle", "cuboid", r"shapes\[0\] of .*a.json is a 'cuboid'"),
        ("label-studio", "project-3.json", '"rotation": 0', '"rle": [0]', "brush mask"),
        ("label-studio", "project-3.json", '["car"]', "[]", "a region with no label"),
        ("cvat", "annotations.xml", "</meta>", "</meta><track/>", "CVAT for images"),
        ("cvat", "annotations.xml", 'xbr="30"', "", "<box> at line 2 of .* should have numbers"),
        ("kitti", "training/label_2/a.txt", "Car", "Race car", "Line 1 of .*a.txt"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_label_file_is_named_with_the_cause(layout, file, old, new, reason, tmp_path):
    spec = str(LAYOUTS[layout](tmp_path, SCENE))
    text = (tmp_path / file).read_text()
    assert old in text
    write_file(tmp_path / file, text.replace(old, new))
    with pytest.raises(UserError, match=reason):
        load_dataset(spec)


@pytest.mark.parametrize(("layout", "file"), [("coco", "labels.json"), ("yolo", "labels/train/a.txt")])
def test_a_file_past_the_limit_is_refused_unread(layout, file, tmp_path):
    spec = str(LAYOUTS[layout](tmp_path, SCENE))
    with (tmp_path / file).open("r+b") as sparse:
        sparse.truncate(5 * 2**30)
    with pytest.raises(UserError, match="the limit"):
        load_dataset(spec)


def test_every_bad_image_is_listed_and_no_file_is_changed(tmp_path):
    writers.write_voc(tmp_path, SCENE)
    image = tmp_path / "JPEGImages/a.jpg"
    image.write_bytes(image.read_bytes()[:1500])
    (tmp_path / "JPEGImages/b.jpg").unlink()
    before = {file: file.read_bytes() for file in tmp_path.rglob("*.*")}
    errors = check_dataset(str(tmp_path)).errors
    assert ["b.xml has no image" in errors[0], "a.jpg is damaged" in errors[1], len(errors)] == [True, True, 2]
    assert {file: file.read_bytes() for file in tmp_path.rglob("*.*")} == before


@pytest.mark.parametrize(("depth", "is_read"), [(100, True), (101, False)])
def test_the_json_nesting_limit_is_exact_and_ignores_strings(depth, is_read, tmp_path):
    file = writers.write_coco(tmp_path, SCENE)
    extra = f'"text": {json.dumps(chr(92) + chr(34) + "[" * 200)}, "nested": {"[" * (depth - 1)}{"]" * (depth - 1)}, '
    write_file(file, "{" + extra + file.read_text()[1:])
    with nullcontext() if is_read else pytest.raises(UserError, match="the limit is 100 levels"):
        assert len(load_dataset(str(file)).objects) == 3


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("_annotations.createml.json", [{"image": "a.jpg", "annotations": [{"coordinates": {"x": 1}}]}]),
        ("labels.csv", "filename,xmin\na.jpg,1"),
        ("ann/a.jpg.json", {"objects": []}),
        ("deep/er/coco.json", {"images": [{"file_name": "a.jpg"}]}),
        ("train.tfrecord", ""),
        ("labels.json", ""),
    ],
)
def test_label_files_that_are_not_understood_are_not_taken_for_no_labels(name, content, tmp_path):
    writers.write_photo(tmp_path / "a.jpg")
    write_file(tmp_path / "README.txt", "Taken in May.")
    assert load_dataset(str(tmp_path)).notes == ()
    write_file(tmp_path / name, content)
    with pytest.raises(UserError, match=f"seem to be labels.*{name}"):
        load_dataset(str(tmp_path))
    assert len(load_dataset(f"{tmp_path}:format=images")) == len(load_dataset(str(tmp_path), labels=False)) == 1


@pytest.mark.parametrize("layout", ["voc", "yolo label-studio", "labelme"])
@pytest.mark.parametrize("labels", [True, False])
def test_files_that_are_left_out_are_counted_and_named(layout, labels, tmp_path):
    LAYOUTS[layout](tmp_path, SCENE)
    for name in ("raw.DNG", "more/scan.jp2"):
        write_file(tmp_path / name, "")
    [note] = load_dataset(str(tmp_path), labels).notes
    assert "2 files of unsupported types (1 .jp2, 1 .dng) were left out: more/scan.jp2, raw.DNG" in note


def test_later_pages_are_counted_and_named(tmp_path):
    page = Image.new("L", (9, 9))
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page, page])
    assert "2 more pages or frames, which were left out: stack.tif" in load_dataset(str(tmp_path)).notes[0]


@pytest.mark.parametrize("layout", ["coco", "voc", "yolo", "labelme", "cvat"])
def test_a_repeated_box_is_one_object_and_reversed_corners_are_ordered(layout, tmp_path):
    box = ("car", 12, 16, 48, 32)
    spec = LAYOUTS[layout](tmp_path, {"a": [box, ("bus", *box[1:]), box]})
    assert convert_to_scene(load_dataset(str(spec))) == {"a": [("bus", *box[1:]), box]}
    reversed_box = ("car", 47, 31, 13, 17) if layout == "voc" else ("car", 48, 32, 12, 16)
    assert convert_to_scene(load_dataset(str(LAYOUTS[layout](tmp_path, {"a": [reversed_box]})))) == {"a": [box]}


@pytest.mark.parametrize("layout", ["coco", "labelme", "cvat", "kitti"])
def test_fractions_are_refused_where_pixels_are_expected(layout, tmp_path):
    with pytest.raises(UserError, match="seem to be fractions"):
        load_dataset(str(LAYOUTS[layout](tmp_path, {"a": [("car", 0.1, 0.2, 0.5, 0.9)]})))


@pytest.mark.parametrize(
    ("corners", "option", "expected"),
    [
        ((1, 21, 40, 60), "", (0, 20, 40, 60)),
        ((0, 21, 40, 60), "", (0, 21, 40, 60)),
        ((10.5, 20.25, 40, 60), "", (10.5, 20.25, 40, 60)),
        ((0, 21, 40, 60), ":origin=1", (0, 20, 40, 60)),
        ((11, 21, 40, 60), ":origin=0", (11, 21, 40, 60)),
    ],
)
def test_voc_corners_count_from_one_unless_the_data_shows_otherwise(corners, option, expected, tmp_path):
    left, top, right, bottom = corners
    writers.write_voc(tmp_path, {"a": [("car", left - 1, top - 1, right, bottom)]})
    assert convert_to_scene(load_dataset(f"{tmp_path}{option}")) == {"a": [("car", *expected)]}


def test_voc_splits_come_from_class_lists_where_there_are_no_others(tmp_path):
    writers.write_voc(tmp_path, SCENE)
    write_file(tmp_path / "ImageSets/Main/car_train.txt", "a.jpg 1\nc.jpg -1\n")
    write_file(tmp_path / "ImageSets/Main/car_val.txt", "b.jpg -1\n")
    assert list(convert_to_scene(load_dataset(str(tmp_path), prefer=TRAINING_SPLITS))) == ["a", "c"]
    assert list(convert_to_scene(load_dataset(f"{tmp_path}:validation"))) == ["b"]


def test_a_wrong_recorded_size_can_be_overridden(tmp_path):
    file = writers.write_coco(tmp_path, SCENE)
    write_file(file, file.read_text().replace('"width": 96', '"width": 192'))
    assert convert_to_scene(load_dataset(f"{file}:size=image")) == sort_scene(SCENE)


def test_cityscapes_boxes_are_the_visible_parts_and_groups_stay_separate(tmp_path):
    groups = [("cargroup", 0, 50, 9, 60), ("cargroup", 80, 50, 90, 60)]
    root = writers.write_cityscapes(tmp_path, {"a": [("car", 0, 0, 40, 20), ("bus", 30, 0, 60, 30), *groups]})
    visible = [("bus", 30, 0, 60, 30), ("car", 0, 0, 30, 20)]
    assert convert_to_scene(load_dataset(str(root)))["a"] == visible + [("car", *box[1:]) for box in groups]
    as_papers = load_dataset(f"{root}:groups=object")
    assert convert_to_scene(as_papers)["a"] == [*visible, ("car", 0, 50, 90, 60)]
    assert not as_papers.objects["crowd"].any()


def test_kitti_ignores_dont_care_regions_and_vans_as_its_own_evaluation_does(tmp_path):
    root = writers.write_kitti(tmp_path / "kitti", {"a": [("van", 20, 20, 40, 40), ("car", 50, 9, 70, 30)]})
    dataset = load_dataset(str(root))
    assert dataset.count_boxes_by_class() == {"Van": 1, "Car": 1}
    write_coco(dataset, dataset.objects, tmp_path / "converted.json")
    converted = load_dataset(str(tmp_path / "converted.json"))
    assert converted.classes == dataset.classes
    assert converted[0]["ignored_boxes"] == dataset[0]["ignored_boxes"] == [[1, 1, 9, 9]]
    assert dataset.reindex_classes(["car"]).objects[["label", "crowd"]].tolist() == [(0, True), (0, False)]
    assert dataset.rename_classes({"Van": "car"}).objects["crowd"].tolist() == [False, False]


def test_bdd100k_ignored_classes_are_crowds_of_their_neighbours(tmp_path):
    names = ["car", "other vehicle", "other person", "trailer"]
    dataset = load_dataset(str(writers.write_bdd100k(tmp_path, {"a": [(name, 1, 1, 9, 9) for name in names]})))
    assert dataset.classes == ("car", "pedestrian", "truck")
    assert dataset.objects[["label", "crowd"]].tolist() == [(0, False), (0, True), (1, True), (2, True)]
