"""The lines of a text file, however it was saved."""

import io
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from matchserve.errors import InputError

# A file with a longer line is no list, and may be gigabytes of something else.
LONGEST_LINE = 1_000_000


def text_lines(path: Path, item: str) -> Iterator[str]:
    """`item` is what each line should hold, for the messages."""
    number, remedy = 0, f"give a text file with {item} on each line"
    try:
        with path.open("rb") as file:
            # This tells UTF-8 from the UTF-16 that PowerShell and Excel write.
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4]), "surrogateescape")
            for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE + 1), ""), 1):
                if len(line) > LONGEST_LINE:
                    raise InputError(
                        f"{path}, line {number} is over the limit of {LONGEST_LINE:,} characters; {remedy}"
                    )
                # The bytes that could not be decoded fail here, on their own line.
                line.encode()
                yield re.sub("[\ufeff\u200b\x1a]", "", line).strip()
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}); {remedy}") from error
    except UnicodeError as error:
        raise InputError(f"{path}, line {max(number, 1)} is not UTF-8; save the file as UTF-8 text") from error
