"""Builds that a whole run shares, however many processes its tests run in."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from support import authors
from support.running import linked_copy, matchserve

# Its matcher is published only on the hub, so a seeded one stands in.
SEEDED = "lightglue-superpoint"


class Build(NamedTuple):
    # It holds this one model, and tests leave it unchanged.
    repository: Path
    printed: str


class Builds:
    def __init__(self, folder):
        # A test may have changed the environment by the time that it asks for a build.
        self._folder, self._environment = folder, dict(os.environ)

    def of(self, preset, *flags, engine="onnxruntime", **variables):
        """What `matchserve build` makes of the authors' weights. The first to ask builds it, and the rest wait."""
        request = repr((preset, sorted(flags), engine, sorted(variables.items())))
        folder = self._folder / f"{preset}-{hashlib.sha256(request.encode()).hexdigest()[:8]}"
        repository, log = folder / "a (user's) repository; é", folder / "printed"
        with FileLock(folder / "lock"):
            if not log.exists():
                weights = _seeded_weights(folder) if preset == SEEDED else authors.weights_of(preset)
                words = preset, *flags, *[f"--weights={weights}"] * bool(weights), f"--engine={engine}"
                result = matchserve("build", *words, f"--repository={repository}", env=self._environment | variables)
                assert result.returncode == 0, result.stdout + result.stderr
                print(result.stdout, result.stderr)
                log.write_text(result.stdout)
        return Build(repository, log.read_text())

    def gather(self, folder, *requests, **options):
        """Makes them at once, and links them into one repository. Each is a preset and its flags, as typed."""
        with ThreadPoolExecutor(len(requests)) as pool:
            for build in pool.map(lambda request: self.of(*request.split(), **options), requests):
                linked_copy(build.repository, folder)
        return folder


def _seeded_weights(folder):
    # Importing `transformers` takes seconds, which most runs of a few tests need not spend.
    from support.seeded import seeded_lightglue

    seeded_lightglue().save_pretrained(folder / "weights")
    return folder / "weights"
