"""A model in the caller's own process. Importing this loads neither the runtime nor the builder."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matchserve.errors import InputError
from matchserve.extras import needing
from matchserve.files import PathLike
from matchserve.matcher import DEFAULT_TIMEOUT, Matcher
from matchserve.versions import Version, pinned

if TYPE_CHECKING:
    from matchserve.local.transport import LocalTransport


def load(
    model: str,
    *,
    weights: PathLike | None = None,
    repository: PathLike | None = None,
    model_version: Version = None,
    device: str = "auto",
    timeout: float = DEFAULT_TIMEOUT,
) -> "LocalMatcher":
    """Open a model in this process, with no server. A preset is built into the user's cache folder at its first use.

    Args:
        model: A preset such as "lightglue-aliked" or "sift", or the name of a model in `repository`.
        weights: A folder with the preset's weights. By default they come from the Hugging Face hub.
        repository: A folder that `matchserve build` or `matchserve convert` wrote. Nothing is built or changed there.
        model_version: Which version of the model in `repository` to open. None is the default one. A method that
            is given a `model_version` raises unless it is the one that was opened.
        device: "cpu", "cuda" or "cuda:N". "auto" is the first GPU where it and TensorRT are there, and warns where
            only one of them is. With `repository`, it is what the model was built for.
        timeout: The seconds that a call may take, unless it is given a `timeout` of its own.
    """
    if not isinstance(model, str):
        raise InputError(f"model is {model!r}; give the name of a preset, or of a model in repository=")
    if weights is not None and repository is not None:
        raise InputError("a model in a repository has its weights already; leave out weights= or repository=")
    if model_version not in (None, "") and repository is None:
        raise InputError("only a model in a repository has versions; give repository=, or leave out model_version=")
    model = pinned(model, model_version)
    with needing("local", "matchserve.load"), _keeping("LD_LIBRARY_PATH"):
        from matchserve.local.devices import choose_device, device_named
        from matchserve.local.transport import open_preset, open_stored

    if repository is not None:
        opening = partial(open_stored, _folder("repository", repository), model, device_named(device))
    else:
        folder = None if weights is None else _folder("weights", weights)
        opening = partial(open_preset, model, folder, choose_device(device))
    return LocalMatcher(opening, timeout)


@contextlib.contextmanager
def _keeping(variable: str) -> Iterator[None]:
    """Importing OpenCV adds an empty entry to the library path, which stands for any child's working folder."""
    before = os.environ.get(variable)
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(variable, None)
        elif os.environ.get(variable) != before:
            os.environ[variable] = before


def _folder(name: str, given: PathLike) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{name} has type {type(given).__name__}; give the path of a folder")
    if not (folder := Path(os.path.expanduser(given))).is_dir():  # noqa: PTH111 - Path's own raises on ~draft
        raise InputError(f"{given} {'is a file' if folder.exists() else 'does not exist'}; {name}= takes a folder")
    return folder.absolute()


class LocalMatcher(Matcher):
    """What `load` returns. It has the methods, results and errors of `Client`, and threads may share it.

    `close`, the end of a `with` block, or dropping the last reference gives back its memory and its threads.
    """

    def __init__(self, opening: Callable[[], "LocalTransport"], timeout: float) -> None:
        super().__init__(timeout)
        self._deadline(None)
        self._opening = opening
        self._transports = {os.getpid(): opening()}
        self._title, self._device = self._transport().title, self._transport().device

    def __repr__(self) -> str:
        return f"<LocalMatcher: {self._title} on {self._device}>"

    def __getstate__(self) -> dict[str, Any]:
        """A copy opens the model again when it is first used."""
        return vars(self) | {"_transports": {}}

    @property
    def device(self) -> str:
        """Where the model runs: "cpu" or "cuda:N"."""
        return self._device

    def close(self) -> None:
        """Give back the model's memory and threads. Calls that are waiting, and any later ones, raise."""
        if transport := self._transports.get(os.getpid()):
            transport.close()

    def _transport(self) -> "LocalTransport":
        """A forked child has none of its parent's threads, so it opens the model again."""
        if transport := self._transports.get(os.getpid()):
            return transport
        for inherited in list(self._transports.values()):
            inherited.require_forkable()
        return self._transports.setdefault(os.getpid(), self._opening())
