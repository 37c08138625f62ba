"""Tells the headers that Triton forwards from a request's settings. It hands a model both as parameters."""

import difflib
import functools
import re
from collections.abc import Mapping, Sequence

from matchserve_runtime.settings import EXTRACTION, MATCHING, TURNING_A_PAIR, TURNING_ONE

SETTINGS = EXTRACTION + MATCHING + TURNING_ONE + TURNING_A_PAIR
PATTERN_OPTION = re.compile(r"--(?:grpc|http)-header-forward-pattern[=\0]([^\0]*)")
# A name this like a setting's is taken for a misspelling, even where every header is forwarded.
LIKENESS = 0.65


class ForwardedHeaders:
    def __init__(self, triton_command: Sequence[str]) -> None:
        self._patterns = list(map(_compiled, PATTERN_OPTION.findall("\0".join(triton_command))))
        self._is_header = functools.lru_cache(256)(self._could_be_header)

    def split(self, parameters: Mapping[str, object]) -> tuple[Mapping[str, object], Mapping[str, object]]:
        """The settings, and the headers by their names in lower case."""
        if not self._patterns:
            return parameters, {}
        headers = {name.lower(): value for name, value in parameters.items() if self._is_header(name)}
        return {name: value for name, value in parameters.items() if not self._is_header(name)}, headers

    def _could_be_header(self, name: str) -> bool:
        if not any(pattern.search(name) for pattern in self._patterns):
            return False
        name = name.lower()
        return name.startswith("x-") or not difflib.get_close_matches(name.replace("-", "_"), SETTINGS, 1, LIKENESS)


def _compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern, re.IGNORECASE)
    except re.error:
        # Triton's dialect has forms that Python's lacks. Then any name may be a header's.
        return re.compile("")
