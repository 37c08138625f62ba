"""A global descriptor for each photo: VLAD (Jégou et al., 2010) over its local descriptors.

The centres are learnt on the set itself, so no second network is needed, and any extractor will do.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from matchserve.photo_sets.output.store import ResultStore
from matchserve.photo_sets.pairing.neighbours import NeighbourIndex
from matchserve.photo_sets.progress import Progress
from matchserve.results import Floats

CENTRES = 256
# Each centre's residual keeps this many principal axes. So 10,000 photos take 330 MB, whatever the extractor.
AXES = 32
TRAINING_PHOTOS, TRAINING_DESCRIPTORS, ITERATIONS = 256, 128 * CENTRES, 8


@dataclass(frozen=True)
class Vocabulary:
    """Both arrays have rows as wide as a local descriptor."""

    centres: Floats
    axes: Floats

    @classmethod
    def learn(cls, descriptors: Floats) -> "Vocabulary":
        """By seeded k-means over rows of descriptors."""
        if not len(descriptors):
            descriptors = np.zeros((1, descriptors.shape[1]), np.float32)
        centres = descriptors[np.random.default_rng(0).choice(len(descriptors), CENTRES, len(descriptors) < CENTRES)]
        for _ in range(ITERATIONS):
            members = _members(descriptors, centres)
            centres += _residuals(descriptors, centres, members) / members.sum(axis=0).clip(1)[:, None]
        residuals = descriptors - centres[members.argmax(axis=1)]
        return cls(centres, np.linalg.eigh(residuals.T @ residuals)[1].T[::-1][:AXES].astype(np.float32))

    def describe(self, descriptors: Floats) -> Floats:
        residuals = _residuals(descriptors, self.centres, _members(descriptors, self.centres)) @ self.axes.T
        # With each centre's part at the same length, a repeated texture cannot drown the rest.
        return _unit(_unit(residuals).ravel())


def similarity_index(
    store: ResultStore, ids: Mapping[str, Sequence[int]], training: Sequence[str], source: str, progress: Progress
) -> NeighbourIndex:
    """`ids` are the stored features that describe each photo, and `source` says what computed them.

    The vocabulary is learnt on the photos of `training`. It and the global descriptors are stored.
    """

    def descriptors_of(name: str) -> Floats:
        return np.concatenate([store.features(one).descriptors.T for one in ids[name]])

    # A small set's vocabulary is learnt anew each time that the set has grown fourfold.
    key = store.key_of("vlad", source, min(len(training), TRAINING_PHOTOS).bit_length() // 2)
    if (stored := store.array(key)) is None:
        random, photos = np.random.default_rng(0), training[:: -(-len(training) // TRAINING_PHOTOS)]
        each = TRAINING_DESCRIPTORS // len(photos)
        samples = [rows[random.permutation(len(rows))[:each]] for rows in map(descriptors_of, photos)]
        learnt = Vocabulary.learn(np.concatenate(samples))
        store.add_array(key, stored := np.concatenate([learnt.centres, learnt.axes]))
    vocabulary = Vocabulary(stored[:CENTRES], stored[CENTRES:])

    vectors = np.empty((len(ids), CENTRES * len(vocabulary.axes)), np.float32)
    for row, name in enumerate(progress.bar(ids, "Describing", len(ids), "photo")):
        if (vector := store.array(f"{key} {list(ids[name])}")) is None:
            vector = vocabulary.describe(descriptors_of(name)).astype(np.float16)
            store.add_array(f"{key} {list(ids[name])}", vector)
        vectors[row] = vector
    # A photo without keypoints would be equally near to all, and nearer than most. This puts it far from all.
    vectors[~vectors.any(axis=1), 0] = 10
    return NeighbourIndex(list(ids), vectors)


def _members(descriptors: Floats, centres: Floats) -> Floats:
    """For each descriptor, a row with a 1 at its nearest centre."""
    closeness = descriptors @ centres.T - 0.5 * np.einsum("kd,kd->k", centres, centres)
    members = np.zeros_like(closeness)
    members[np.arange(len(members)), closeness.argmax(axis=1)] = 1
    return np.asarray(members)


def _residuals(descriptors: Floats, centres: Floats, members: Floats) -> Floats:
    return np.asarray(members.T @ descriptors - members.sum(axis=0)[:, None] * centres)


def _unit(rows: Floats) -> Floats:
    return np.asarray(rows / np.linalg.norm(rows, axis=-1, keepdims=True).clip(1e-6))
