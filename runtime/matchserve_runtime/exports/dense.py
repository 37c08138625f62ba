"""Keypoints from a score map and a descriptor map, chosen and sampled as SuperPoint or XFeat does it."""

import cv2
import numpy as np

from matchserve_runtime.arrays import Array
from matchserve_runtime.tiles import BORDER, CELL

NMS_RADIUS = 4
NMS_RECOVERY_ROUNDS = 2
RELIABLE_NMS_RADIUS, LOWEST_HEAT = 2, 0.05


def scores_from_cells(logits: Array) -> Array:
    """(65, rows, columns) logits, of 8x8 positions and "no keypoint", to a score for each pixel."""
    odds = np.exp(logits - logits.max(axis=0))
    _, rows, columns = logits.shape
    cells = (odds / odds.sum(axis=0))[:-1].reshape(CELL, CELL, rows, columns)
    return np.asarray(cells.transpose(2, 0, 3, 1).reshape(rows * CELL, columns * CELL))


def peaks(heat: Array, radius: int = NMS_RADIUS, rounds: int = NMS_RECOVERY_ROUNDS) -> tuple[Array, Array]:
    """Positions (x, y) and scores of the local maxima that are clear of the border."""
    square = np.ones((2 * radius + 1,) * 2, np.uint8)
    heat = np.ascontiguousarray(heat, np.float32)
    kept = heat == cv2.dilate(heat, square)
    for _ in range(rounds):
        free = cv2.dilate(kept.astype(np.uint8), square) == 0
        rest = np.where(free, heat, 0)
        kept |= free & (rest == cv2.dilate(rest, square))
    ys, xs = (at + BORDER for at in np.nonzero(kept[BORDER:-BORDER, BORDER:-BORDER]))
    return np.stack([xs, ys], axis=1).astype(np.float32), heat[ys, xs]


def reliable_peaks(heat: Array, reliability: Array) -> tuple[Array, Array]:
    """As XFeat picks them: closer together, and ranked by how well they are expected to match."""
    keypoints, scores = peaks(np.where(heat > LOWEST_HEAT, heat, 0), RELIABLE_NMS_RADIUS, rounds=0)
    xs, ys = keypoints.astype(int).T
    return keypoints, scores * cv2.resize(reliability, heat.shape[::-1], interpolation=cv2.INTER_LINEAR)[ys, xs]


def sample(descriptor_map: Array, keypoints: Array, stride: int) -> Array:
    """Unit descriptors (D, N), interpolated from a (D, rows, columns) map."""
    cells = np.array(descriptor_map.shape[:0:-1])
    position = (keypoints - (stride - 1) / 2) / (cells * stride - (stride + 1) / 2) * (cells - 1)
    first = np.floor(position).astype(int).clip(0, cells - 2)
    fraction = (position - first).clip(0, 1)
    total = np.zeros((len(descriptor_map), len(keypoints)), np.float32)
    for step in (0, 0), (1, 0), (0, 1), (1, 1):
        xs, ys = (first + step).T
        total += unit_columns(descriptor_map[:, ys, xs]) * np.where(step, fraction, 1 - fraction).prod(axis=1)
    return unit_columns(total)


def sample_bicubic(descriptor_map: Array, keypoints: Array, size: tuple[int, ...]) -> Array:
    """As `sample`, but on XFeat's grid, which spreads the map over an image of this width and height."""
    if not len(keypoints):
        return np.zeros((len(descriptor_map), 0), np.float32)
    position = (keypoints / np.subtract(size, 1) * descriptor_map.shape[:0:-1] - 0.5).astype(np.float32)[None]
    xs, ys = position[..., 0].copy(), position[..., 1].copy()
    return unit_columns(
        np.vstack([cv2.remap(plane, xs, ys, cv2.INTER_CUBIC) for plane in unit_columns(descriptor_map)])
    )


def unit_columns(columns: Array) -> Array:
    return np.asarray(columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-12))
