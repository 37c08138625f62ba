"""`load` and a served `Client` give the same results and the same errors. On the CPU they are exactly equal."""

import dataclasses
import inspect
import itertools

import cv2
import numpy as np
import pytest
from PIL import Image

import matchserve
from matchserve import Client, Features, MatchserveError
from matchserve_builder.families import PRESETS
from matchserve_server.launch.server import running_server

FEW = {"resize": 160, "max_keypoints": 128}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if dataclasses.is_dataclass(ours):
        for field in dataclasses.fields(ours):
            assert_same(getattr(ours, field.name), getattr(theirs, field.name))
    elif isinstance(ours, list):
        for one, other in zip(ours, theirs, strict=True):
            assert_same(one, other)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
        assert ours.flags.writeable == theirs.flags.writeable
    else:
        assert ours == theirs


@pytest.fixture(scope="module")
def colours(photos):
    return [np.asarray(Image.open(photo).convert("RGB"))[100:340, 200:520] for photo in photos]


@pytest.fixture(scope="module")
def every_preset(builds, tmp_path_factory):
    """A repository, and a client of it. NAME~direct answers all that is asked here."""
    folder = builds.gather(tmp_path_factory.mktemp("every"), *PRESETS)
    with running_server(folder, only=[f"{name}~direct" for name in PRESETS]) as server, Client(server.url) as client:
        yield folder, client


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset(every_preset, preset, colours):
    def results(matcher):
        file = cv2.imencode(".jpg", colours[1][:, :, ::-1])[1].tobytes()
        features = matcher.extract(colours[0], preset, **FEW), matcher.extract(file, preset, **FEW)
        matches = matcher.match(colours[0], file, preset, rotation="none", **FEW)
        return [matches, *features, matcher.match_features(*features, preset)]

    folder, client = every_preset
    with matchserve.load(preset, repository=folder) as local:
        ours = results(local)
    assert_same(ours, results(client))
    assert len(ours[0]) > 10


@pytest.fixture(scope="module")
def both(builds, url_of):
    with matchserve.load("sift", repository=builds.of("sift").repository) as local, Client(url_of("sift")) as client:
        yield local, client


def test_the_methods_are_the_clients():
    methods = {name: x for name, x in inspect.getmembers(Client, inspect.isfunction) if not name.startswith("_")}
    assert len(methods) > 8
    for name, method in methods.items():
        assert inspect.signature(getattr(matchserve.LocalMatcher, name)) == inspect.signature(method)


def turned_by_exif(pixels):
    image = Image.fromarray(np.rot90(pixels))
    image.getexif()[0x0112] = 6
    return image


def stream(matcher, a, b):
    first, second = (matcher.extract(image, max_keypoints=200) for image in (a, b))
    bad, refused = Features(first.keypoints, first.scores, first.descriptors[:5], first.image_size), []
    pairs = [(a, b), (first, second), (first, bad), (second, a), (b"junk", b), (second, first[:0]), (second, first)]
    results = list(matcher.match_many(iter(pairs), on_error=lambda _, error: refused.append(str(error)), **FEW))
    assert (len(results), len(refused)) == (5, 2)
    return [results, refused]


CALLS = {
    "colour": lambda matcher, a, b: matcher.match(a, b),
    "floats, channels first": lambda matcher, a, b: matcher.match(a.transpose(2, 0, 1) / 255, b[:, ::-1] * 0.3, **FEW),
    "Pillow": lambda matcher, a, b: matcher.match(turned_by_exif(a), Image.fromarray(b).convert("L"), resize=(99, 77)),
    "mask and turns": lambda matcher, a, b: matcher.extract(a, mask=a[:, :, 0] > 100, turns=1, **FEW),
    "features and an image": lambda matcher, a, b: matcher.match(matcher.extract(a, **FEW), b, **FEW),
    "blank": lambda matcher, a, b: matcher.match(a * 0, b, **FEW),
    "many": stream,
    "about": lambda matcher, a, b: [matcher.models(), matcher.identify(), matcher.describe().max_keypoints],
}


@pytest.mark.parametrize("call", CALLS)
def test_results(both, colours, call):
    assert_same(*(CALLS[call](matcher, *colours) for matcher in both))


def features_of(count, value=0.1):
    return Features(np.ones((count, 2)), np.ones(count), np.full((128, count), value), (9, 9))


FAULTS = {
    "no file": lambda matcher, a: matcher.match(a, "missing.jpg"),
    "no image": lambda matcher, a: matcher.match(a, b"junk"),
    "cut short": lambda matcher, a: matcher.extract(cv2.imencode(".jpg", a)[1].tobytes()[:2000]),
    "shape": lambda matcher, a: matcher.match(np.zeros((7, 7, 7)), a),
    "type": lambda matcher, a: matcher.extract(7),
    "mask": lambda matcher, a: matcher.extract(a, mask=np.ones((5, 5))),
    "setting": lambda matcher, a: matcher.match(a, a, max_keypoints=0),
    "threshold": lambda matcher, a: matcher.match_features(features_of(3), features_of(3), match_threshold=2),
    "NaN": lambda matcher, a: matcher.match_features(features_of(3), features_of(3, np.nan)),
    "model": lambda matcher, a: matcher.match(a, a, "other"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_errors(both, colours, fault):
    def error_of(matcher):
        with pytest.raises(MatchserveError) as raised:
            FAULTS[fault](matcher, colours[0])
        return raised.value

    ours, theirs = map(error_of, both)
    assert (type(ours), ours.code) == (type(theirs), theirs.code)
    # Only a server's message can name its address.
    assert fault == "model" or str(ours) == str(theirs)


def test_a_source_may_refill_one_buffer(both, colours):
    def frames():
        for image in itertools.islice(itertools.cycle(colours), 4):
            buffer[...] = image
            yield colours[0], buffer

    buffer, (local, client) = np.empty_like(colours[0]), both
    assert_same(list(local.match_many(frames(), **FEW)), [client.match(colours[0], x, **FEW) for x in colours] * 2)
