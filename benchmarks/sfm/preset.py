"""`matchserve pairs` against a server of its own. As for the peers, starting Python and importing are not timed."""

import importlib
import sys
from pathlib import Path

from matchserve_cli.main import main
from matchserve_cli.serving import ROLES_FOR_SETS
from matchserve_server.launch.server import private_server
from sfm.worker import Message, serve

IMPORTED_ON_USE = ("job", "formats.colmap", "formats.hloc")


def run(repository: str, model: str) -> None:
    for name in IMPORTED_ON_USE:
        importlib.import_module(f"matchserve.photo_sets.{name}")
    with private_server(Path(repository), model, ROLES_FOR_SETS) as server:

        def do(job: Message) -> Message:
            target = ["--url", server.url, "--model", model, "--out", job["out"], "--format", job["format"]]
            if status := main(["pairs", job["images"], *target, "--no-progress", *job["options"]]):
                sys.exit(status)
            return {}

        serve(do)


if __name__ == "__main__":
    run(*sys.argv[1:])
