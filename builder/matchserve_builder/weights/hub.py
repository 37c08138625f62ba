"""Downloads one file from the Hugging Face hub, or says quickly why it cannot."""

import json
import logging
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.files import digest

FILE_NAME = "model.safetensors"
DETECTOR_PREFIX = "keypoint_detector."
ANSWER_SECONDS = 8
REMEDY = "pass --weights DIR, a folder that holds the weights"


class HubUnavailable(Failure):
    pass


@dataclass(frozen=True)
class HubModel:
    """A snapshot that `transformers` saved, pinned by its revision."""

    repository: str
    revision: str

    def download(self) -> Path:
        return _cached(self.repository, FILE_NAME, self.revision) or _fetch(self.repository, FILE_NAME, self.revision)


@dataclass(frozen=True)
class HubFile:
    """A file on a repository's main branch, pinned by its content."""

    repository: str
    name: str
    sha256: str

    def download(self) -> Path:
        path = _cached(self.repository, self.name, "main")
        if path and digest(path.read_bytes()) == self.sha256:
            return path
        path = _fetch(self.repository, self.name, "main")
        if digest(path.read_bytes()) != self.sha256:
            raise HubUnavailable(
                f"{self.name} from {self.repository} on the Hugging Face hub is not the authors' file, "
                f"whose SHA-256 is {self.sha256}; {REMEDY}"
            )
        return path


def require_architecture(weights: Path, expected: Mapping[str, object]) -> None:
    """These entries of a snapshot's config.json change what the network computes, and no tensor's shape."""
    path = weights.with_name("config.json")
    try:
        config = dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise BadInput(f"cannot read {path} ({error}); download it again") from error
    for key, value in expected.items():
        if config.get(key) not in (None, value):
            raise BadInput(
                f"{path} sets {key} to {config[key]}, and this preset has {value}; export the model to ONNX, "
                "and build it with --extractor and --matcher"
            )


def split_detector(stored: Tensors) -> tuple[Tensors, Tensors]:
    """A matcher's snapshot holds its detector too. These are the detector's tensors, and the rest."""
    detector = {name: tensor for name, tensor in stored.items() if name.startswith(DETECTOR_PREFIX)}
    rest = {name: tensor for name, tensor in stored.items() if name not in detector}
    return {name.removeprefix(DETECTOR_PREFIX): tensor for name, tensor in detector.items()}, rest


def _cached(repository: str, name: str, revision: str) -> Path | None:
    """Every file is pinned, so a cached copy needs no network."""
    cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
    return Path(cached) if isinstance(cached, str) else None


def _fetch(repository: str, name: str, revision: str) -> Path:
    try:
        _probe(huggingface_hub.hf_hub_url(repository, name, revision=revision))
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # The library's HTTP client, and so its errors, differ between its versions.
        reason = str(error).strip().partition("\n")[0] or f"no answer in {ANSWER_SECONDS} s"
        raise HubUnavailable(f"cannot download {repository} from the Hugging Face hub ({reason}); {REMEDY}") from error


def _probe(url: str) -> None:
    """The library retries for minutes, and no timeout of its own covers a name lookup that hangs."""
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    answer: Future[object] = Future()

    def ask() -> None:
        try:
            answer.set_result(huggingface_hub.get_hf_file_metadata(url, timeout=ANSWER_SECONDS))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    answer.result(ANSWER_SECONDS)
