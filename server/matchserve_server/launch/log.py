"""Triton's log: what of it the operator sees and in which form, and what it says about a failure."""

import contextlib
import json
import re
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timezone

from matchserve_runtime.errors import Failure
from matchserve_runtime.store.manifest import StoredModel

# This comes before the message of any of our own failures to load a model.
FAILURE_MARK = "<matchserve>"
# Triton logs these as errors or warnings on every machine without a GPU.
HARMLESS = re.compile(
    "CudaDriverHelper has not been initialized|unable to create stream for|no pinned memory pool"
    "|Unable to allocate pinned system memory.*(driver version is insufficient|no CUDA-capable device)"
)
# A line in either of Triton's formats: the level, the place in its source, and the message.
LINE = re.compile(r"(?:\S+Z )?([IWE])(?:\d{4} [\d:.]+)? +\d+ (\S+:\d+)\] ?(.*)")
TABLE_ROW = re.compile(r"[+|]|$")
LEVELS = {"I": "info", "W": "warning", "E": "error"}
INCIDENT = re.compile(r'(\S+): internal error (\w+) in request (".*")$', re.MULTILINE)
ASKS_FOR_MORE = re.compile(r"--log-(verbose[= ]0*[1-9]|info[= ](true|on|1))", re.IGNORECASE)
LOAD_FAILURE = re.compile(
    r"""(?:failed to load|Poll failed for model directory) '([^']+)'(?: version \d+)?: (.+?)"?$""", re.M
)


def level_of(line: str) -> str:
    """What has no level comes from a crash, or from a library that prints its complaints."""
    if HARMLESS.search(line) or TABLE_ROW.match(line):
        return "info"
    return LEVELS[found[1]] if (found := LINE.match(line)) else "error"


def is_alarming(line: str) -> bool:
    return level_of(line) == "error"


class ServerLog:
    """Prints Triton's warnings and errors, or all its lines, and the launcher's own, as "text" or as "json"."""

    def __init__(self, form: str, *, verbose: bool, triton_options: Sequence[str]) -> None:
        self._as_json = form == "json"
        self._spans_lines = bool(ASKS_FOR_MORE.search(" ".join(triton_options)))
        self._verbose, self._level = verbose or self._spans_lines, "info"
        # Before the server is ready, a failure is reported once, by the error that ends the command.
        self._held: list[str] | None = []
        self._lock = threading.Lock()

    def show(self, line: str) -> None:
        """Takes a line of Triton's."""
        # Some of Triton's verbose messages, such as a model's config, go on in lines that have no level.
        if not self._spans_lines or LINE.match(line) or line.startswith("Signal ("):
            self._level = level_of(line)
        if self._verbose or self._level != "info":
            text = _record(self._level, **_fields(line)) if self._as_json else line
            with self._lock:
                if self._held is None or self._verbose:
                    print(text, file=sys.stderr, flush=True)
                else:
                    self._held.append(text)

    def say(self, message: str) -> None:
        with self._lock:
            print(self._own(message), file=sys.stderr, flush=True)

    def ready(self, message: str) -> None:
        with self._lock:
            for text in self._held or ():
                print(text, file=sys.stderr, flush=True)
            self._held = None
            print(self._own(message), flush=True)

    def _own(self, message: str) -> str:
        return _record("info", source="matchserve", message=message) if self._as_json else message


def _record(level: str, **fields: str) -> str:
    return json.dumps({"time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"), "level": level, **fields})


def _fields(line: str) -> dict[str, str]:
    source, message = found.group(2, 3) if (found := LINE.match(line)) else ("triton", line)
    # Triton quotes a message as JSON does, so that it is one line.
    with contextlib.suppress(ValueError):
        message = json.loads(message) if message.startswith('"') else message
    fields = {"source": source, "message": message}
    if ours := INCIDENT.match(message):
        fields |= {"model": ours[1], "incident": ours[2], "request_id": json.loads(ours[3])}
    return fields


@contextlib.contextmanager
def marking_failures() -> Iterator[None]:
    """For a model that loads inside Triton, so that `explanation` finds its failure in the log."""
    try:
        yield
    except Failure as error:
        raise RuntimeError(f"{FAILURE_MARK} {error}") from error


def explanation(log: Iterable[str], built: Mapping[str, StoredModel]) -> str | None:
    """Why one of our models did not load: in its own words, or else in Triton's, which offer no remedy."""
    text = "\n".join(log)
    if ours := re.search(rf"{FAILURE_MARK} (.+?)(?:\\n|$)", text, re.MULTILINE):
        return ours[1]
    for name, reason in LOAD_FAILURE.findall(text):
        if name in built:
            return f"Triton cannot load {name} ({reason}); rebuild it with `{built[name].rebuild_command} --overwrite`"
    return None
