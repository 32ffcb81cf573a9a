"""Polygons and bounding boxes of the shapes that annotation tools draw."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

ELLIPSE_VERTEX_COUNT = 64


def compute_bounds(polygons: Sequence[NDArray]) -> list[float]:
    """Return (left, top, right, bottom) around polygons of shape (N, 2)."""
    points = np.concatenate(polygons)
    return [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]


def rotate_points(points: NDArray, degrees: float, pivot: ArrayLike) -> NDArray:
    """Return `points` (N, 2) rotated about `pivot`, clockwise as an image is displayed."""
    cosine = np.cos(np.radians(degrees))
    sine = np.sin(np.radians(degrees))
    return (points - pivot) @ np.array([[cosine, sine], [-sine, cosine]]) + pivot


def build_rectangle(left: float, top: float, right: float, bottom: float) -> NDArray:
    """Return the corners of a rectangle, (4, 2)."""
    return np.array([(left, top), (right, top), (right, bottom), (left, bottom)], float)


def build_ellipse(centre: ArrayLike, radii: ArrayLike) -> NDArray:
    """Return a polygon on an axis-aligned ellipse that includes its four extreme points."""
    angles = np.linspace(0, 2 * np.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
    return np.column_stack([np.cos(angles), np.sin(angles)]) * np.asarray(radii) + np.asarray(centre)


def rotate_box(corners: Sequence[float], degrees: float) -> Sequence[float]:
    """Return the bounds of (left, top, right, bottom) rotated about its centre, as CVAT's `rotation` means."""
    if not degrees:
        return corners
    points = build_rectangle(*corners)
    return compute_bounds([rotate_points(points, degrees, points.mean(axis=0))])
