"""`make demo`: build the best model that can be had, match two photos through Triton, and draw the result."""

import argparse
import sys
from pathlib import Path

from matchserve_builder.families import PRESETS
from matchserve_builder.reference import sample_photos
from matchserve_builder.weights.hub import HubUnavailable
from matchserve_cli.common import user_path
from matchserve_cli.main import main as matchserve
from matchserve_runtime.errors import BadInput
from matchserve_runtime.store.repository import model_names

# Those that may be used commercially come first.
LEARNED = [
    "lightglue-aliked",
    "lightglue-xfeat",
    "xfeat",
    "lightglue-disk",
    "superglue-outdoor",
    "superglue-indoor",
    "lightglue-superpoint",
]
FALLBACK = "sift"
OUT = Path("out")
# Not ./model_repository, where a build for a GPU would change the committed sift.
REPOSITORY = OUT / "model_repository"


def has_weights(preset: str, folder: Path | None) -> bool:
    """Whether the folder holds them, or without a folder whether the hub supplies them."""
    load = PRESETS[preset].load_weights
    try:
        return bool(load and load(folder))
    except (BadInput, HubUnavailable):
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, usage="make demo [A=PHOTO B=PHOTO] [WEIGHTS=DIR]")
    for name in "a", "b", "weights", "engine":
        parser.add_argument(f"--{name}", required=True)
    options = parser.parse_args()
    if bool(options.a) != bool(options.b):
        parser.error("give both photos, or neither")
    photos = [options.a, options.b] if options.a else [str(path) for path in sample_photos()]

    for photo in photos:
        if not user_path(photo).is_file():
            parser.error(f"{photo} is not a file; check the path")

    repository, status = f"--repository={REPOSITORY}", 0
    build = ["build", repository, f"--engine={options.engine}"]
    if options.weights:
        # If the folder holds no preset's weights, the build says what it lacks.
        model = next((name for name in LEARNED if has_weights(name, user_path(options.weights))), LEARNED[0])
        status = matchserve([*build, model, f"--weights={options.weights}"])
    elif has_weights(model := LEARNED[0], None):
        status = matchserve([*build, model])
    elif (model := next((name for name in LEARNED if name in model_names(REPOSITORY)), FALLBACK)) == FALLBACK:
        print(f"Using {FALLBACK}: the Hugging Face hub did not supply ALIKED. `make demo WEIGHTS=DIR` uses a copy.")
        status = matchserve([*build, FALLBACK])
    outputs = [f"--out={OUT / 'matches.npz'}", f"--plot={OUT / 'matches.png'}"]
    return status or matchserve(["match", "--triton", repository, f"--model={model}", *outputs, "--", *photos])


if __name__ == "__main__":
    sys.exit(main())
