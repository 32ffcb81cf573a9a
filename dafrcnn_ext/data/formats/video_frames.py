"""Sample frames of videos into image files, so that a video can be a target."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from ...errors import UserError
from ..io.video import Video, save_frame
from .request import Request

# The frames of one dataset, divided evenly among its videos, and the least that one video gets.
MAX_FRAME_COUNT = 2000
MIN_FRAMES_PER_VIDEO = 10
_NOTES_FILE = "notes.json"


def extract_frames(request: Request, videos: list[Path]) -> list[str]:
    """Return the absolute paths of distinct frames of `videos`. An unreadable video is skipped with a note."""
    frames = []
    max_count = max(MIN_FRAMES_PER_VIDEO, MAX_FRAME_COUNT // max(1, len(videos)))
    for video in videos:
        try:
            directory = _extract_video(video, max_count)
        except UserError as error:
            request.notes.append(f"{error} It was skipped.")
            continue
        frames += sorted(map(str, directory.glob("*.jpg")))
        request.notes += json.loads((directory / _NOTES_FILE).read_bytes())
    if frames:
        request.notes.append(f"{len(frames)} distinct frames of {len(videos)} videos are used, kept in {_get_cache()}.")
    return frames


def _get_cache() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "dafrcnn", "frames").absolute()


def _extract_video(path: Path, max_count: int) -> Path:
    """Return the cache directory with the video's frames. It is named by content, so a moved video finds it again."""
    video = Video(path)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
    directory = _get_cache() / f"{digest}-{max_count}"
    if not (directory / _NOTES_FILE).is_file():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
            staging = Path(temporary_directory, "frames")
            staging.mkdir()
            for index, pixels in video.sample_distinct_frames(max_count):
                save_frame(pixels, staging, index)
            (staging / _NOTES_FILE).write_text(json.dumps(video.notes))
            with suppress(OSError):  # another process extracted the same frames first
                staging.rename(directory)
    return directory
