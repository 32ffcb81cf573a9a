import pytest

from dafrcnn_ext import UserError
from dafrcnn_ext.files import (
    CHECKSUM_DIRECTORY,
    check_output_directory,
    check_output_file,
    write_output_directory,
    write_output_file,
    write_output_text,
)


def test_only_an_unmodified_output_is_replaced(tmp_path):
    path = tmp_path / "new/table.csv"
    for text in ("first", "second", "second", "third"):
        write_output_text(path, text)
    assert len(list((path.parent / CHECKSUM_DIRECTORY).iterdir())) == 1
    path = path.parent.rename(tmp_path / "moved") / path.name
    check_output_file(path)
    path.write_text("THIRD")
    with pytest.raises(UserError, match="modified since"):
        write_output_text(path, "fourth")
    assert path.read_text() == "THIRD"
    write_output_text(path, "fourth", force=True)
    assert path.read_text() == "fourth"


def test_a_file_saved_during_the_write_is_kept(tmp_path):
    with pytest.raises(UserError, match="not written by dafrcnn"), write_output_file(tmp_path / "a") as partial:
        partial.write_text("output")
        (tmp_path / "a").write_text("corrections")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["corrections"]


def test_unusable_output_paths_are_refused_and_nothing_is_created(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write to"):
        check_output_file(tmp_path / "file/sub/a.json")
    with pytest.raises(UserError, match="Cannot write to"):
        check_output_directory(tmp_path / "file")
    with pytest.raises(UserError, match="not a regular file"):
        check_output_file(tmp_path, force=True)
    check_output_file(tmp_path / "new/a.json")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_an_interrupted_directory_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), write_output_directory(tmp_path / "labels") as staging:
        (staging / "a.txt").write_text("0 0.5")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
