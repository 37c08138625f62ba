"""Reads the manual's pages, and writes the tables that come from the code."""

import re

from matchserve_builder.families import PRESETS
from support.running import ROOT

FILES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
PAGES = {file.relative_to(ROOT).as_posix(): file.read_text("utf-8") for file in sorted(FILES)}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def code_blocks(page, *languages):
    return [code for language, code in FENCED.findall(PAGES[page]) if language in languages]


def sections(text):
    """The prose under each heading, by the anchor that GitHub gives it."""
    _, *parts = re.split(r"^#+ (.*)", FENCED.sub("", text), flags=re.MULTILINE)
    anchors = [re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in parts[::2]]
    return dict(zip(anchors, parts[1::2], strict=True))


def links(text):
    """The path and the anchor of each link within the project. Either may be empty."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCED.sub("", text))


def presets_table():
    """It has the first sentence of each licence. A build prints the whole."""
    rows = [
        (f"`{x.name}`", x.summary, "Yes" if x.commercial else "No", x.licence.partition(". ")[0].rstrip("."))
        for x in PRESETS.values()
    ]
    return _table(["Preset", "What it is", "Commercial use", "Licence"], rows)


def defaults_table():
    settings = "max_keypoints", "keypoint_threshold", "match_threshold"
    rows = [
        (f"`{x.name}`", *(f"{getattr(x.defaults, name):g}" for name in settings), str(x.descriptor_width))
        for x in PRESETS.values()
    ]
    return _table(["Preset", *(f"`{name}`" for name in settings), "Descriptor width"], rows)


def _table(titles, rows):
    header, *body = (f"| {' | '.join(row)} |" for row in (titles, *rows))
    return "\n".join([header, "|---" * len(titles) + "|", *body])
