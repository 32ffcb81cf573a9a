"""FSDR by its definition: both images as 64 band images, one matched at a time."""

import cv2
import numpy as np
from scipy import fft

from dafrcnn_ext.data.transforms.fsdr.randomize import NOISE_FLOOR


def resize_image(image, height, width):
    shrinks = height <= image.shape[0] and width <= image.shape[1]
    method = cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR
    planes = np.atleast_3d(image).astype(float).transpose(2, 0, 1)
    return np.dstack([cv2.resize(plane.copy(), (width, height), interpolation=method) for plane in planes])


def build_ring_mask(side, ring):
    # In whole numbers: ring * side / 64 <= distance < (ring + 1) * side / 64.
    squared = 64**2 * (np.arange(side)[:, None] ** 2 + np.arange(side) ** 2)
    return (squared >= (ring * side) ** 2) & ((squared < ((ring + 1) * side) ** 2) | (ring == 63))


def compute_dct(image):
    return fft.dctn(image, axes=(0, 1), norm="ortho")


def compute_idct(spectrum):
    return fft.idctn(spectrum, axes=(0, 1), norm="ortho")


def split_bands(square):
    spectrum = compute_dct(square)
    return [compute_idct(spectrum * build_ring_mask(len(square), ring)[:, :, None]) for ring in range(64)]


def literal_randomize(image, reference, rings):
    side = max(image.shape[:2])
    image_bands = split_bands(resize_image(image, side, side))
    reference_bands = split_bands(resize_image(reference, side, side))
    for ring in rings:
        mask = build_ring_mask(side, ring)
        spectrum = compute_dct(image_bands[ring])
        values = spectrum[mask]
        reference_values = compute_dct(reference_bands[ring])[mask]
        if reference_values.shape != values.shape:
            reference_values = reference_values.mean(axis=1, keepdims=True).repeat(values.shape[1], axis=1)
        matched = np.take_along_axis(np.sort(reference_values, axis=0), values.argsort(axis=0).argsort(axis=0), axis=0)
        spectrum[mask] = np.where(np.abs(values) > NOISE_FLOOR * side, matched, values)
        image_bands[ring] = compute_idct(spectrum)
    return resize_image(sum(image_bands), *image.shape[:2]).reshape(image.shape)
