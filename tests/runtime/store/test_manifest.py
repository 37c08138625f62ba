"""The readers of manifest.json and conversion.json give what was written, or one line with the remedy."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matchserve_runtime.errors import Failure
from matchserve_runtime.settings import Settings
from matchserve_runtime.store import conversion, manifest
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import Manifest
from support.running import FIXTURES

MODULES = {Manifest: manifest, Conversion: conversion}
TEXT = st.text('a1 "\\\n/é😀', min_size=1, max_size=5)
# A whole number in a field for floats is read as a float, which holds these exactly.
SCALARS = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(allow_nan=False) | TEXT
JSON = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, min_size=1, max_size=2)
)
examples = settings(max_examples=60)


@dataclasses.dataclass
class Stored:
    kind: type
    folder: Path
    text: str

    def read(self, content):
        path = self.folder / MODULES[self.kind].FILE_NAME
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return self.kind.read(self.folder)

    def refusal(self, content):
        with pytest.raises(Failure) as raised:
            self.read(content)
        assert str(self.folder) in str(raised.value)
        return str(raised.value)


@pytest.fixture(scope="module", params=[(Manifest, "cosine_matcher"), (Conversion, "histogram")], ids=lambda p: p[1])
def stored(request, tmp_path_factory):
    """As today's code writes a real model's."""
    (kind, model), folder = request.param, tmp_path_factory.mktemp("described")
    shutil.unpack_archive(FIXTURES / "version-1.tar.gz", folder)
    return Stored(kind, folder, kind.read(folder / "model_repository" / model / "1").to_json())


def places(value):
    """Every container and key, at any depth. What a scatter holds is free-form."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list) and key != "scatter":
            yield from places(value[key])


@examples
@given(data=st.data())
def test_what_is_written_is_read(stored, data):
    original = stored.read(stored.text.encode())
    numbers = st.floats(allow_nan=False)
    changes = {
        "name": TEXT,
        "gpu": st.none() | TEXT,
        "arguments": st.lists(TEXT),
        "check": st.none() | st.dictionaries(TEXT, numbers),
    }
    if stored.kind is Manifest:
        changes["defaults"] = st.builds(Settings, st.integers(), numbers, numbers, st.lists(st.integers()).map(tuple))
    changed = dataclasses.replace(original, **data.draw(st.fixed_dictionaries(changes)))
    assert stored.read(changed.to_json().encode("ascii")) == changed


@examples
@given(data=st.data())
def test_a_file_cut_short_or_of_anything_else_is_refused(stored, data):
    cut = st.integers(0, len(stored.text) - 2).map(lambda end: stored.text[:end].encode())
    assert "rebuild the model with `matchserve" in stored.refusal(data.draw(cut | st.binary() | JSON))


def test_so_is_one_nested_too_deeply_to_parse(stored):
    assert "rebuild the model with `matchserve" in stored.refusal(b"[" * 100_000)


@settings(max_examples=200)
@given(data=st.data())
def test_a_value_of_another_type_is_refused_wherever_it_is(stored, data):
    fields = json.loads(stored.text)
    container, key = data.draw(st.sampled_from(list(places(fields))))
    # No field takes either of a pair, but a length may be a number or a name.
    others = {list: [True, 1.5, "x"], dict: [True, 1.5, "x"], str: [True, 1.5, [[]]], bool: [1, "x", None]}
    container[key] = data.draw(st.sampled_from(others.get(type(container[key]), [True, [[]]])))
    assert "rebuild the model with `matchserve" in stored.refusal(fields)


@examples
@given(data=st.data())
def test_any_edit_is_refused_or_read_as_it_stands(stored, data):
    fields = json.loads(stored.text)
    container, key = data.draw(st.sampled_from(list(places(fields))))
    container[key] = data.draw(JSON)
    try:
        written = json.loads(stored.read(fields).to_json())
    except Failure:
        return
    assert written | {"format_version": None} == fields | {"format_version": None}


@examples
@given(step=st.integers(1), fields=st.dictionaries(TEXT, JSON, max_size=2))
def test_a_later_version_is_named_whatever_else_it_holds(stored, step, fields):
    version = MODULES[stored.kind].FORMAT_VERSION + step
    message = stored.refusal(fields | {"format_version": version})
    assert message.endswith(f"has format version {version}, from a later matchserve; upgrade matchserve")
