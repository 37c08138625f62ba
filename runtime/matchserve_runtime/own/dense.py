"""Keypoints from a score map and a descriptor map, chosen and sampled the way SuperPoint does it."""

import cv2
import numpy as np

from matchserve_runtime.arrays import Array
from matchserve_runtime.tiles import BORDER, CELL

NMS_RADIUS = 4
NMS_RECOVERY_ROUNDS = 2


def scores_from_cells(logits: Array) -> Array:
    """(65, rows, columns) logits, of 8x8 positions and "no keypoint", to a score for each pixel."""
    odds = np.exp(logits - logits.max(axis=0))
    _, rows, columns = logits.shape
    cells = (odds / odds.sum(axis=0))[:-1].reshape(CELL, CELL, rows, columns)
    return np.asarray(cells.transpose(2, 0, 3, 1).reshape(rows * CELL, columns * CELL))


def peaks(heat: Array, radius: int = NMS_RADIUS) -> tuple[Array, Array]:
    """Positions (x, y) and scores of the local maxima that are clear of the border."""
    square = np.ones((2 * radius + 1,) * 2, np.uint8)
    heat = np.ascontiguousarray(heat, np.float32)
    kept = heat == cv2.dilate(heat, square)
    for _ in range(NMS_RECOVERY_ROUNDS):
        free = cv2.dilate(kept.astype(np.uint8), square) == 0
        rest = np.where(free, heat, 0)
        kept |= free & (rest == cv2.dilate(rest, square))
    ys, xs = (at + BORDER for at in np.nonzero(kept[BORDER:-BORDER, BORDER:-BORDER]))
    return np.stack([xs, ys], axis=1).astype(np.float32), heat[ys, xs]


def sample(descriptor_map: Array, keypoints: Array, stride: int) -> Array:
    """Unit descriptors (D, N), interpolated from a (D, rows, columns) map."""
    cells = np.array(descriptor_map.shape[:0:-1])
    position = (keypoints - (stride - 1) / 2) / (cells * stride - (stride + 1) / 2) * (cells - 1)
    first = np.floor(position).astype(int).clip(0, cells - 2)
    fraction = (position - first).clip(0, 1)
    total = np.zeros((len(descriptor_map), len(keypoints)), np.float32)
    for step in (0, 0), (1, 0), (0, 1), (1, 1):
        xs, ys = (first + step).T
        total += _unit(descriptor_map[:, ys, xs]) * np.where(step, fraction, 1 - fraction).prod(axis=1)
    return _unit(total)


def _unit(columns: Array) -> Array:
    return np.asarray(columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-12))
