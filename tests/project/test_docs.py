"""The manual's Python examples run, and its links lead somewhere."""

import re

import pytest
from PIL import Image

from support.running import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for page in PAGES}


# The first is run beside the model that it calls, and the second quotes the source.
NOT_MATCHING = ("convert.md", "plugins.md")


def test_the_plugin_tutorial_quotes_the_source():
    files = ROOT / "plugins/matchserve_plugins/plugin.py", ROOT / "examples/plugin.py"
    source = {line.strip() for file in files for line in file.read_text("utf-8").splitlines()}
    quoted = {line.strip() for example in EXAMPLES["plugins.md"] for line in example.splitlines()}
    assert len(quoted) > 5
    assert quoted <= source


@pytest.mark.parametrize("page", [page for page, examples in EXAMPLES.items() if examples and page not in NOT_MATCHING])
def test_python_examples(page, url, small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, pixels in zip(("a.jpg", "b.jpg"), small, strict=True):
        Image.fromarray(pixels).save(name)
    for example in EXAMPLES[page]:
        names = {}
        exec(example.replace("localhost:8001", url), names)
        matches0 = names["matches"].matches0 if "matches" in names else names["result"].as_numpy("matches0")
        assert (matches0 >= 0).sum() > 100


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        text = target.read_text("utf-8") if anchor else ""
        headings = [title.lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.MULTILINE)]
        assert not anchor or anchor in headings
