"""Image files that come as base64, since JSON has no other way to hold them."""

import base64
import binascii
import re

from matchserve_runtime.errors import BadImage

# No image format starts with so many of these characters.
START = re.compile(rb"\s{0,8}(?:data:[\w/+.;=-]{0,100};base64,)?(?=[\w+/-]{16})")
FROM_URL_ALPHABET = bytes.maketrans(b"-_", b"+/")


def file_in(string: bytes, label: str) -> bytes:
    """The string itself, or what it holds in base64: in lines or not, padded or not, or as a `data:` URL."""
    if not (start := START.match(string)):
        return string
    digits = string[start.end() :].translate(FROM_URL_ALPHABET, b" \t\r\n")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error as error:
        raise BadImage(label, "is text, but not whole base64; give an image file's bytes, or their base64") from error
