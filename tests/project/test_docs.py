"""The manual's examples run, its links lead somewhere, and its reference says what the code does."""

import argparse
import importlib
import inspect
import re
import shlex
import shutil
import subprocess
from itertools import takewhile

import numpy as np
import pytest
from PIL import Image

import matchserve
from matchserve_builder import families
from matchserve_cli.main import COMMANDS, _with_resize_joined, parser
from support import manual, running
from support.manual import PAGES, code_blocks, links, sections
from support.running import ROOT

PLUGIN_TUTORIAL, ADDING_A_MODEL = "docs/how-to/write-a-plugin.md", "docs/internals/adding-a-model.md"
# The last is run beside the model that it calls, by test_convert_served.py.
TESTED_APART = PLUGIN_TUTORIAL, ADDING_A_MODEL, "docs/how-to/convert-a-model.md"


@pytest.mark.parametrize("page", [page for page in PAGES if code_blocks(page, "python") and page not in TESTED_APART])
def test_python_examples(page, url, builds, small, tmp_path, monkeypatch):
    # These builds are shared, and need no hub. test_installation.py has `load` build its own.
    load = matchserve.load
    monkeypatch.setattr(matchserve, "load", lambda preset: load(preset, repository=builds.of(preset).repository))
    monkeypatch.chdir(tmp_path)
    for name, pixels in zip("ab", small, strict=True):
        for suffix in "jpg", "png":
            Image.fromarray(pixels).save(f"{name}.{suffix}")
    for example in code_blocks(page, "python"):
        names = {}
        exec(example.replace("localhost:8001", url), names)
        matches0 = names["matches"].matches0 if "matches" in names else names["result"].as_numpy("matches0")
        assert (matches0 >= 0).sum() > 100


def test_the_start_page_shows_what_its_commands_print(photos, tmp_path, monkeypatch):
    def words_and_counts(output):
        output = re.sub(r"\d+ ms", "ms", output)
        return re.sub(r"\d+", "N", output), [int(number) for number in re.findall(r"\d+", output)]

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name, photo in zip(("a.png", "b.png"), photos, strict=True):
        shutil.copy(photo, tmp_path / name)
    sessions = code_blocks("docs/start.md", "console")
    assert sessions
    for command, shown in (session.split("\n", 1) for session in sessions):
        result = running.matchserve(*shlex.split(command)[2:], cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        (words, counts), (shown_words, shown_counts) = map(words_and_counts, (result.stderr + result.stdout, shown))
        assert words == shown_words
        # OpenCV's SIFT finds slightly different keypoints on another processor.
        assert counts == pytest.approx(shown_counts, rel=0.02)


def test_the_plugin_tutorial_quotes_the_source():
    files = *ROOT.glob("plugins/**/plugin.py"), ROOT / "examples/plugin.py"
    source = {line.strip() for file in files for line in file.read_text("utf-8").splitlines()}
    quoted = {line.strip() for example in code_blocks(PLUGIN_TUTORIAL, "python") for line in example.splitlines()}
    assert len(quoted) > 5
    assert quoted <= source


def test_the_worked_family_builds_and_matches_a_known_shift(greys, tmp_path, monkeypatch):
    for code in code_blocks(ADDING_A_MODEL, "python"):
        file = tmp_path / code.splitlines()[0].removeprefix("# ")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(code)
    monkeypatch.setattr(families, "__path__", [*families.__path__, str(tmp_path / "families")])
    (preset,) = importlib.import_module("matchserve_builder.families.harris").PRESETS
    monkeypatch.setitem(families.PRESETS, preset.name, preset)
    monkeypatch.chdir(tmp_path)
    options = parser().parse_args(["build", "harris", "--engine", "onnxruntime"])
    options.run(options)

    Image.fromarray(greys[0][100:301, 200:503]).save("a.png")
    Image.fromarray(greys[0][107:340, 213:490]).save("b.png")
    result = running.matchserve("match", "a.png", "b.png", "--model", "harris", "--out", "matches.npz")
    assert result.returncode == 0, result.stderr
    with np.load("matches.npz") as saved:
        matched = saved["matches"] >= 0
        shifts = saved["keypoints0"][matched] - saved["keypoints1"][saved["matches"][matched]]
    assert len(shifts) > 200
    assert (shifts == [13, 7]).all(axis=1).mean() > 0.98


def test_every_command_that_is_shown_parses():
    blocks = [block for page in PAGES for block in code_blocks(page, "sh", "console")]
    lines = re.findall(r"^(?:\$ )?matchserve (?!\()(.*)", "".join(blocks).replace("\\\n", ""), re.MULTILINE)
    assert len(lines) > 25
    for line in lines:
        try:
            parser().parse_args(_with_resize_joined(list(takewhile("|".__ne__, shlex.split(line, comments=True)))))
        except SystemExit:
            pytest.fail(f"matchserve {line}")


def documented_options(command):
    """The table row of each option under a page's "Options", and in the shared groups that it links to there."""
    own = sections(PAGES[f"docs/reference/commands/{command}.md"])["options"]
    shared = sections(PAGES["docs/reference/commands/shared-options.md"])
    text = own + "".join(shared[anchor] for path, anchor in links(own) if path == "shared-options.md")
    rows = [line for line in text.splitlines() if line.startswith("|")]
    return {option: row for row in rows for option in re.findall(r"`(--[\w-]+)", row.split("|")[1])}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_page_has_its_options_and_no_others(command):
    (commands,) = (action for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    actions = [action for action in commands.choices[command]._actions if action.dest != "help"]
    choices = {option: action.choices or () for action in actions for option in action.option_strings}
    rows = documented_options(command)
    assert set(rows) == set(choices)
    assert [(option, x) for option in choices for x in choices[option] if f"`{x}`" not in rows[option]] == []


def test_the_python_reference_has_every_public_name():
    text = PAGES["docs/reference/python.md"] + PAGES["docs/reference/errors.md"]
    methods = inspect.getmembers(matchserve.Client, inspect.isfunction)
    names = [*matchserve.__all__, *(name for name, _ in methods if not name.startswith("_"))]
    assert [name for name in names if not re.search(rf"(`|## ){name}\b", text)] == []


@pytest.mark.parametrize("table", [manual.presets_table, manual.defaults_table])
def test_the_tables_of_presets_are_the_builders(table):
    page = "docs/reference/presets.md"
    if f"\n\n{table()}\n\n" not in PAGES[page]:
        pytest.fail(f"{page} should have this table:\n\n{table()}", pytrace=False)


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for path, anchor in links(PAGES[page]):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in sections(target.read_text("utf-8")), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(PAGES) - {path for path, _ in links(sections(PAGES["README.md"])["manual"])} == {"README.md"}


def test_the_pages_that_other_files_name_exist():
    search = ["git", "grep", "--only-matching", "-hIE", r"\bdocs/[a-z/-]+\.md", "--", ":!tests/fixtures"]
    assert set(subprocess.check_output(search, cwd=ROOT, text=True).split()) <= set(PAGES)


def test_the_source_files_that_the_manual_names_exist():
    files = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    named = {name for text in PAGES.values() for name in re.findall(r"`([\w/]+\.(?:py|cu))`", text)}
    assert len(named) > 20
    assert [name for name in named if not any(f"/{file}".endswith(f"/{name}") for file in files)] == []
