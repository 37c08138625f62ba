"""The detectors that a manifest can name."""

from collections.abc import Callable

from matchserve_runtime.engines import Runner
from matchserve_runtime.extractors import Extractor, whole_image
from matchserve_runtime.extractors.sift import RootSift
from matchserve_runtime.extractors.superpoint import SuperPoint
from matchserve_runtime.own.wiring import OWN_COLOUR_DETECTOR
from matchserve_runtime.store.manifest import Manifest

# Each is made from the manifest, and a function that opens its network if it has one.
DETECTORS: dict[str, Callable[[Manifest, Callable[[], Runner]], Extractor]] = {
    "sift": lambda *_: RootSift(),
    "superpoint": lambda manifest, open_network: SuperPoint(manifest, open_network()),
    whole_image.NAME: lambda manifest, open_network: whole_image.WholeImage(manifest, open_network()),
}


def takes_colour(manifest: Manifest) -> bool:
    """Whether the detector is given RGB pixels instead of grey ones."""
    if manifest.detector == whole_image.NAME:
        return whole_image.channels_of(manifest) == 3
    return manifest.detector == OWN_COLOUR_DETECTOR
