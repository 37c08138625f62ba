"""Features and matches. Positions are (x, y) in the stored image's pixels, with (0, 0) the centre of the first."""

from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from matchserve import npz
from matchserve.errors import InputError
from matchserve.feature_forms import as_columns, is_record, parts_of, without_batch_axis
from matchserve.files import PathLike, replacing
from matchserve.geometry import Geometry, estimate, pose_of
from matchserve.gpu_tensors import Held, gpu_of
from matchserve.images import as_array
from matchserve.pose import cameras_from

Floats = NDArray[np.float32]
Indices = NDArray[np.int32]

JSON_FORMAT_VERSION = 1
# The server shrinks a longer image to this, unless it is given a resize.
DEFAULT_LONG_SIDE = 1600
# What `Features` have in place of `descriptors` while those are on a GPU.
_HELD = "_held"


@dataclass(frozen=True, eq=False)
class View:
    """The upright, resized picture that a detector saw. A matcher works on positions in it.

    `size` is its (width, height), and `to_image` the 2x3 affine map from its (x, y) to those of the stored image.
    """

    size: tuple[int, int]
    to_image: NDArray[np.float64]

    @property
    def pixel_size(self) -> NDArray[np.float64]:
        """How many stored pixels one of the view's spans, along the stored image's x and y."""
        return np.asarray(np.hypot(*self.to_image[:, :2].T))

    def from_image(self, keypoints: Floats) -> Floats:
        """Map (N, 2) `keypoints` from the stored image into the view."""
        return np.asarray((keypoints - self.to_image[:, 2]) @ np.linalg.inv(self.to_image[:, :2]).T, np.float32)


@dataclass(frozen=True, eq=False, init=False)
class Features:
    """One image's features. It holds read-only copies of the arrays, so the caller may reuse its own.

    Args:
        keypoints: (N, 2). Or all the features in one dictionary, as LightGlue, kornia, XFeat and hloc have them.
        scores: (N,). Without them, `has_scores` is false and each is 1, which only SuperGlue's matcher minds.
        descriptors: (D, N). In a dictionary, or after a batch axis, they may be (N, D) too.
        image_size: (width, height).
        view, model, computed_by, fingerprint: `extract` sets these. With the view, `match_features` gives what
            `match` gives at the same resize.

    Each array may be a PyTorch tensor, and may have a batch axis of 1 in front. Descriptors on a GPU are copied
    there, where a model from `load` takes them, and move to the host when they are first read.
    """

    keypoints: Floats
    scores: Floats
    descriptors: Floats
    image_size: tuple[int, int]
    view: View | None
    model: str | None
    computed_by: str | None
    fingerprint: str | None
    has_scores: bool

    def __init__(
        self,
        keypoints: Any,
        scores: ArrayLike | None = None,
        descriptors: ArrayLike | None = None,
        image_size: ArrayLike | None = None,
        view: View | None = None,
        model: str | None = None,
        computed_by: str | None = None,
        fingerprint: str | None = None,
        has_scores: bool = True,
    ) -> None:
        if from_record := is_record(keypoints):
            given = zip((None, scores, descriptors, image_size), parts_of(keypoints), strict=True)
            keypoints, scores, descriptors, image_size = (part if own is None else own for own, part in given)
        if descriptors is None or image_size is None:
            name = "descriptors" if descriptors is None else "image_size"
            raise InputError(f"these features have no {name}; give Features(..., {name}=...) too")
        keypoints = without_batch_axis(_numbers("keypoints", keypoints), 2)
        size = without_batch_axis(_numbers("image_size", image_size), 1)
        if keypoints.size == 0:
            keypoints = keypoints.reshape(0, 2)
        if keypoints.ndim != 2 or keypoints.shape[1] != 2:
            raise InputError(f"keypoints has shape {keypoints.shape}; give (N, 2), an x and a y for each")
        count = len(keypoints)
        has_scores = scores is not None and (has_scores or bool((as_array(scores) != 1).any()))
        scores = without_batch_axis(_numbers("scores", np.ones(count) if scores is None else scores), 1)
        on_gpu = count > 0 and gpu_of(descriptors) is not None
        columns: Any = descriptors if on_gpu else _numbers("descriptors", descriptors)
        if from_record or columns.ndim == 3:
            columns = as_columns(without_batch_axis(columns, 2), count)
        if scores.shape != (count,):
            raise InputError(f"scores has shape {scores.shape}; give ({count},), one for each keypoint")
        if len(shape := tuple(columns.shape)) != 2 or shape[1] != count:
            hint = ": transpose them" if len(shape) == 2 and shape[0] == count else ""
            raise InputError(f"descriptors has shape {shape}; give (D, {count}), a column a keypoint{hint}")
        if size.shape != (2,) or not ((size >= 1) & (size < 2**31) & (size == np.floor(size))).all():
            raise InputError(f"image_size is {image_size!r}; give (width, height) in whole pixels")
        # The class is frozen.
        vars(self).update(
            {_HELD: Held(columns)} if on_gpu else {"descriptors": columns},
            keypoints=keypoints,
            scores=scores,
            image_size=(int(size[0]), int(size[1])),
            view=view,
            model=model,
            computed_by=computed_by,
            fingerprint=fingerprint,
            has_scores=has_scores,
        )

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """A copy goes through the constructor, so that its arrays are read-only too."""
        return Features, tuple(getattr(self, field.name) for field in fields(self))

    # A type checker would take any name for an attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name != "descriptors":
                raise AttributeError(f"'Features' object has no attribute {name!r}")
            if held := held_descriptors(self):
                vars(self)[name] = _numbers(name, held.ready())
                vars(self).pop(_HELD, None)
            return vars(self)[name]

    def __len__(self) -> int:
        return len(self.keypoints)

    def __getitem__(self, chosen: slice | ArrayLike) -> "Features":
        """The features that a mask of N booleans, an array of indices or a slice picks."""
        try:
            index = chosen if isinstance(chosen, slice) else without_batch_axis(as_array(chosen), 1)
            rows = np.arange(len(self))[index if isinstance(index, slice) or index.size else slice(0)]
            if rows.ndim != 1:
                raise IndexError("this is no row of indices")
        except IndexError as error:
            raise InputError(
                f"cannot choose from {len(self)} keypoints ({error}); give a boolean for each, indices or a slice"
            ) from error
        descriptors = held.ready() if (held := held_descriptors(self)) else self.descriptors
        return replace(self, keypoints=self.keypoints[rows], scores=self.scores[rows], descriptors=descriptors[:, rows])

    # Python would otherwise iterate by `__getitem__`, and NumPy would take it for a sequence.
    __iter__ = None

    def __repr__(self) -> str:
        width, height = self.image_size
        descriptors = held.tensor if (held := held_descriptors(self)) else self.descriptors
        found = f"{len(self)} keypoints with {len(descriptors)}-wide descriptors in {width}x{height}"
        return f"<Features: {found}{', no scores' * (not self.has_scores)}{f', by {self.model}' * bool(self.model)}>"


def held_descriptors(features: Features) -> Held | None:
    """The descriptors, if they are still on a GPU."""
    held: Held | None = vars(features).get(_HELD)
    return held


def as_features(value: object, label: str) -> Features:
    if isinstance(value, Features):
        return value
    if not is_record(value):
        raise InputError(f"{label} is a {type(value).__name__}; give a matchserve.Features, or a dictionary of them")
    return Features(value)


def _numbers(name: str, value: ArrayLike) -> Floats:
    try:
        return frozen(as_array(value), np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} is not an array of numbers ({error}); give a NumPy array") from error


def frozen(array: NDArray[Any], dtype: DTypeLike = None) -> NDArray[Any]:
    """The array made read-only. It is copied unless nothing can change it already."""
    owner = array
    while isinstance(owner, np.ndarray) and not owner.flags.writeable and owner.base is not None:
        owner = owner.base
    is_fixed = isinstance(owner, bytes) or (isinstance(owner, np.ndarray) and not owner.flags.writeable)
    array = np.asarray(array, dtype) if is_fixed else np.array(array, dtype, order="C")
    array.flags.writeable = False
    return array


@dataclass(frozen=True, eq=False)
class Matches:
    """The keypoints of two images, and which correspond. `len` counts the matches, and the arrays are read-only.

    Attributes:
        keypoints0, keypoints1, scores0, scores1: Every keypoint, (N, 2), and its detection score.
        matches0, matches1: For each keypoint, the index of its partner in the other image, or -1.
        matching_scores0, matching_scores1: The confidence, which a mutual pair under the threshold has too.
        image_size0, image_size1: The (width, height) of each image as stored.
        model, computed_by: The model's name, and its engine and precision, such as "onnxruntime fp32".
        fingerprint: It stands for the build and the code that ran it. Results that share one can be combined.
        pixel_size: The most stored pixels that one of the detector's spans, where that is known.
        turns: The quarter turns anticlockwise that `rotation="auto"` gave image 1. Keypoints are still as stored.
    """

    keypoints0: Floats
    keypoints1: Floats
    scores0: Floats
    scores1: Floats
    matches0: Indices
    matches1: Indices
    matching_scores0: Floats
    matching_scores1: Floats
    image_size0: tuple[int, int]
    image_size1: tuple[int, int]
    model: str
    computed_by: str
    fingerprint: str | None = None
    pixel_size: float | None = None
    turns: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                object.__setattr__(self, name, frozen(value))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Matches, tuple(vars(self).values())

    def __len__(self) -> int:
        return int(np.count_nonzero(self.matches0 >= 0))

    def __repr__(self) -> str:
        return f"<Matches: {summary_of(self, '')}, by {self.model} ({self.computed_by})>"

    @property
    def points0(self) -> Floats:
        """The matched keypoints of image 0, row for row with `points1` and `confidence`."""
        return self.keypoints0[self.matches0 >= 0]

    @property
    def points1(self) -> Floats:
        """The partners of `points0` in image 1."""
        return self.keypoints1.take(self.matches0[self.matches0 >= 0], axis=0)

    @property
    def confidence(self) -> Floats:
        """The confidence of each match, from 0 to 1."""
        return self.matching_scores0[self.matches0 >= 0]

    @property
    def num_coherent(self) -> int:
        """About how many matches agree with the matches around them. Between unrelated photos, few do."""
        from matchserve_runtime.coherence import coherence

        return coherence(self.points0, self.points1).matches

    @property
    def is_weak(self) -> bool:
        """Whether under 50 matches, or under a fifth of the lesser number of keypoints, are coherent."""
        from matchserve_runtime.coherence import is_weak

        return is_weak(self.num_coherent, min(len(self.keypoints0), len(self.keypoints1)))

    def verify(self, kind: str, *, threshold: float | None = None, intrinsics: ArrayLike | None = None) -> Geometry:
        """Find the matrix that most matches fit.

        Args:
            kind: "homography", "fundamental", or "essential", which gives the relative pose too.
            threshold: The largest error of an inlier, in the stored images' pixels.
            intrinsics: For "essential", a 3x3 camera matrix or (fx, fy, cx, cy), in the stored image's pixels. It is
                one for both images, or a pair of them.
        """
        cameras = None if intrinsics is None else cameras_from(intrinsics, (self.image_size0, self.image_size1))
        # Where the resize is not known, it is taken to be the default.
        pixel_size = self.pixel_size or max(*self.image_size0, *self.image_size1) / DEFAULT_LONG_SIDE
        return estimate(kind, self.points0, self.points1, threshold, pixel_size, cameras, self.confidence)

    def save(self, path: PathLike, geometry: Geometry | None = None) -> None:
        """Write to `path` the .npz file of SuperGlue's own script, with any turn, and what any `geometry` holds."""
        extras: dict[str, NDArray[Any]] = {"turns": np.array(self.turns)} if self.turns else {}
        if geometry is not None:
            extras["inliers"] = np.zeros(len(self.matches0), bool)
            extras["inliers"][self.matches0 >= 0] = inliers_of(self, geometry)
            if geometry.matrix is not None:
                extras[geometry.kind] = geometry.matrix
            extras |= pose_of(geometry)
        with replacing(path) as file:
            file.write(npz_bytes(self.keypoints0, self.keypoints1, self.matches0, self.matching_scores0, **extras))

    def to_dict(self) -> dict[str, Any]:
        """Plain lists and numbers, for JSON."""
        fields = {
            name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in vars(self).items()
        }
        return {"format_version": JSON_FORMAT_VERSION, "num_matches": len(self), **fields}


def summary_of(matches: Matches, noun: str = " matches") -> str:
    turn = f", with image 1 turned {90 * matches.turns} degrees anticlockwise" * bool(matches.turns)
    return f"{len(matches)}{noun} between {len(matches.keypoints0)} and {len(matches.keypoints1)} keypoints{turn}"


def clearly_beats(coherent: int, other: int, fewer_keypoints: int = 0) -> bool:
    """Whether a result with so many coherent matches should replace one with the `other` number."""
    from matchserve_runtime import coherence

    return coherence.clearly_beats(coherent, other, fewer_keypoints)


def inliers_of(matches: Matches, geometry: Geometry) -> NDArray[np.bool_]:
    if len(geometry.inliers) != len(matches):
        raise InputError(f"this geometry is of {len(geometry.inliers)} matches, not these {len(matches)}; verify these")
    return geometry.inliers


def npz_bytes(keypoints0: Floats, keypoints1: Floats, matches0: Indices, scores0: Floats, **more: Any) -> bytes:
    matches = {"matches": matches0.astype(np.int64), "match_confidence": scores0, **more}
    return npz.archive({"keypoints0": keypoints0, "keypoints1": keypoints1, **matches})
