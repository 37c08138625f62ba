"""Loads `tensorrt` or `tensorrt_rtx`, whose APIs are the same where it matters, and keeps their error messages."""

import functools
import importlib
import importlib.util

from matchserve_runtime.errors import Failure, SetupFailure
from matchserve_runtime.store.manifest import TENSORRT, TENSORRT_RTX

MODULES = {TENSORRT: "tensorrt", TENSORRT_RTX: "tensorrt_rtx"}
EXTRAS = {TENSORRT: "gpu", TENSORRT_RTX: "rtx"}


def is_installed(engine: str) -> bool:
    return importlib.util.find_spec(MODULES[engine]) is not None


def install_command(engine: str) -> str:
    return f"`pip install '.[{EXTRAS[engine]}]'` in the matchserve checkout"


class Library:
    def __init__(self, engine: str) -> None:
        try:
            self.api = api = importlib.import_module(MODULES[engine])
        except (ImportError, OSError) as error:
            raise SetupFailure(f"{engine} cannot be loaded ({error})", f"run {install_command(engine)}") from error
        self.version = str(api.__version__)
        self._errors: list[str] = []
        errors = self._errors

        class Logger(api.ILogger):  # type: ignore[misc, name-defined]
            def log(self, severity: int, message: str) -> None:
                if int(severity) <= int(api.ILogger.ERROR):
                    errors.append(message)

        self.logger = Logger()
        # The parser turns RoiAlign and DeformConv into NVIDIA's own plugins, and a plan with those needs them to load.
        api.init_libnvinfer_plugins(self.logger, "")

    def take_errors(self) -> str:
        """TensorRT signals failure by returning None or False, and gives the reason only to its logger."""
        reason = "; ".join(dict.fromkeys(self._errors)) or "it gave no reason"
        self._errors.clear()
        return reason

    def failure(self, what: str, remedy: str) -> Failure:
        return Failure(f"TensorRT could not {what} ({self.take_errors()}); {remedy}")


@functools.cache
def load(engine: str) -> Library:
    """TensorRT keeps the first logger that it is given for the life of the process, so there is only one."""
    return Library(engine)
