"""What Triton's log says about a failure."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping

from matchserve_runtime.errors import Failure
from matchserve_runtime.store.manifest import StoredModel

# This comes before the message of any of our own failures to load a model.
FAILURE_MARK = "<matchserve>"
# Triton logs these as errors on every machine without a GPU.
HARMLESS = re.compile("CudaDriverHelper has not been initialized|unable to create stream for")
LOAD_FAILURE = re.compile(
    r"""(?:failed to load|Poll failed for model directory) '([^']+)'(?: version \d+)?: (.+?)"?$""", re.M
)


def is_alarming(line: str) -> bool:
    """Whether a line is neither information, a warning nor a part of one of Triton's tables."""
    return not (re.match(r"[IW]\d{4} |[+|]|$", line) or HARMLESS.search(line))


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
