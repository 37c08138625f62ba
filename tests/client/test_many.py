"""`Client.match_many`, the server's cache behind it, and `AsyncClient`."""

import asyncio
import contextlib
import dataclasses
import inspect
import sqlite3
import struct
import threading
from functools import partial
from itertools import combinations, count, islice
from types import SimpleNamespace

import numpy as np
import pytest

from matchserve import AsyncClient, Client, Features, InputError, ServerUnavailable, ordered
from matchserve.errors import NotCached
from matchserve.transport.connection import Connection
from matchserve.transport.protocol import Joined
from matchserve.transport.retries import Deadline
from matchserve_runtime.slots import SIZE_VARIABLE
from matchserve_server.launch.endpoints import free_port
from matchserve_server.launch.server import running_server
from support.compare import best, brute_force_ratio_test
from support.running import all_at_once, batches_above_one


@pytest.fixture(scope="module")
def features(client, room):
    """Of different counts, one of them none."""
    found = [client.extract(room[0] / name, "sift") for name in room[1]]
    return [best(one, limit) for limit in (200, 300) for one in found] + [best(found[0], 0)]


@pytest.fixture
def sent(monkeypatch):
    """For each request to NAME_cached, how many pairs it asked for and how many sets of descriptors it carried."""
    counts, infer = [], Connection.infer

    def counting(self, model, inputs, *rest):
        counts.append((len(inputs["keys"]), sum(isinstance(key, Joined) for key in inputs["keys"].flat)))
        return infer(self, model, inputs, *rest)

    monkeypatch.setattr(Connection, "infer", counting)
    return counts


@pytest.fixture
def quick(monkeypatch):
    """However loaded this machine is, the server seems quick enough for full batches."""
    monkeypatch.setattr("matchserve.streaming.pairs.BACKLOG_SECONDS", 1e6)
    monkeypatch.setattr(ordered, "FILLING_SECONDS", 1e6)


def assert_right(results, pairs):
    for matches, pair in zip(results, pairs, strict=True):
        np.testing.assert_array_equal(matches.matches0, brute_force_ratio_test(*pair)["matches0"])


def test_results_come_in_order_in_batches_and_descriptors_are_not_sent_again(client, features, sent, quick):
    pairs = list(combinations(features, 2)) * 2
    results = list(client.match_many(pairs, "sift", in_flight=128))
    assert_right(results, pairs)
    sizes, carried = np.transpose(sent)
    assert sizes.sum() == len(pairs)
    assert sizes.max() == client.max_batch_size("sift") // 2
    assert len(features) <= carried.sum() <= 2 * len(features)
    # A pair's neighbours in its request change no bit of it.
    for matches, alone in zip(results[-30:], client.match_many(pairs[-30:], "sift", in_flight=1), strict=True):
        np.testing.assert_equal(vars(matches), vars(alone))


def test_a_bad_pair_in_a_batch_fails_alone(client, features, sent, quick):
    spoilt = dataclasses.replace(features[1], scores=features[1].scores * np.inf)
    narrow = dataclasses.replace(features[1], descriptors=features[1].descriptors[:64])
    good = [features[:2]] * 40
    pairs = [*good, (features[0], spoilt), good[0], (narrow, features[0]), (spoilt, spoilt), *good]
    failures = []
    results = client.match_many(pairs, "sift", on_error=lambda pair, error: failures.append((pair, str(error)[:22])))
    assert_right(list(results), [*good, good[0], *good])
    assert max(sent)[0] > 1
    messages = "scores1 holds NaN or i", "descriptors0 has width", "scores0 holds NaN or i"
    assert failures == list(zip([pairs[40], *pairs[42:44]], messages, strict=True))


def job(work, new_bytes=0):
    return ordered.Job(work, work, new_bytes, largest_batch=32)


@pytest.mark.parametrize(
    ("last", "seconds", "largest"),
    [(job(100), 1, 32), (job(10**7), 1, 1), (job(100), 1e-6, 1), (job(100, 8 * 10**6), 1, 2)],
    ids=["quick", "slow", "short timeout", "large"],
)
def test_only_quick_and_small_jobs_fill_a_batch(monkeypatch, last, seconds, largest):
    """After a stretch of quick ones. By its own clock, the server takes 10 ms for a request, or 2 s for a slow job."""
    clock = threading.local()
    monkeypatch.setattr(ordered, "time", SimpleNamespace(monotonic=int, perf_counter=lambda: getattr(clock, "now", 0)))
    sizes = []

    def serve(batch):
        clock.now = getattr(clock, "now", 0) + (2 if batch[-1] > 100 else 0.01)
        sizes.append(batch.count(last.item))
        return batch

    jobs = [job(50)] * 1000 + [last] * 300
    assert [result for _, result in ordered.Window(serve, 256, seconds).run(jobs)] == [one.item for one in jobs]
    assert max(sizes) == largest


def test_in_order_widens_to_its_limit_and_raises_a_failure_in_its_turn():
    together = threading.Barrier(8)

    def call(item):
        if 40 <= item < 48:
            together.wait(60)
        return 1 / (60 - item)

    taken = count()
    results = ordered.in_order(call, taken, 8)
    assert list(islice(results, 60)) == [1 / (60 - item) for item in range(60)]
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert next(taken) <= 60 + 8


@pytest.mark.parametrize("calls", [21, 100])
def test_calls_behind_keep_their_order_and_none_follows_a_failure(calls):
    done, lags = [], []

    def make_calls():
        with ordered.behind(4) as later:
            for number in range(calls):
                later(lambda number=number: done.append(1 / (20 - number)))
                lags.append(number - len(done))

    with pytest.raises(ZeroDivisionError):
        make_calls()
    assert done == [1 / (20 - number) for number in range(20)]
    assert max(lags) < 4


@pytest.mark.parametrize("model", ["sift", "superglue-outdoor"])
def test_images_and_features_give_what_match_gives(client, small, model):
    settings = {"resize": 200, "max_keypoints": 150}
    expected = client.match(*small, model, match_threshold=0.4, **settings)
    first, second = (client.extract(image, model, **settings) for image in small)
    pairs = [small, (first, small[1]), (small[0], second), (first, second)]
    results = list(client.match_many(pairs, model, match_threshold=0.4, **settings))
    assert len(expected) > 20
    assert [matches.points1.tolist() for matches in results] == [expected.points1.tolist()] * 4


def test_it_reads_only_so_far_ahead(client, features):
    taken = count(1)
    endless = (features[:2] for _ in taken)
    assert len(list(islice(client.match_many(endless, "sift", in_flight=5), 20))) == 20
    assert next(taken) - 1 <= 20 + 5


def test_a_result_does_not_wait_for_the_next_pair(client, features, small):
    answered = threading.Semaphore(0)

    def paced():
        for pair in [features[:2]] * 4 + [(features[0], small[0]), small]:
            yield pair
            assert answered.acquire(timeout=60)

    assert len([answered.release() for _ in client.match_many(paced(), "sift")]) == 6


def test_a_source_can_stay_in_the_callers_thread(client, features):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        pairs = ((features[a], features[b]) for a, b in database.execute("VALUES (0, 1), (1, 2)"))
        assert_right(list(client.match_many(pairs, "sift", same_thread=True)), [features[:2], features[1:3]])


def test_a_failure_comes_in_its_turn(client, features, small):
    good = features[:2]
    narrow = dataclasses.replace(good[1], descriptors=good[1].descriptors[:64])
    pairs = [(good[0], narrow), good, (small[0], b"junk"), "ab", good]
    failures = []
    results = client.match_many(pairs, "sift", on_error=lambda _, error: failures.append(str(error)))
    assert_right(list(results), [good] * 2)
    for failure, message in zip(failures, ["has width 64", "image1 is not an image", "give two images"], strict=True):
        assert message in failure

    def broken():
        yield good
        raise KeyError

    for source, error in (pairs[1:], InputError), (broken(), KeyError):
        results = client.match_many(source, "sift")
        assert_right([next(results)], [good])
        with pytest.raises(error):
            next(results)


def test_a_key_stands_for_the_whole_content(url, features):
    def call(keys, **changes):
        arrays = {name: getattr(features[0], name) for name in ("keypoints", "scores", "descriptors")}
        arrays = arrays | {"image_size": np.array([480, 360], np.int32)} | changes
        inputs = {f"{name}{side}": array[None] for name, array in arrays.items() for side in (0, 1) if not keys[side]}
        return connection.infer("sift_cached", inputs | {"keys": np.array([keys], object)}, {}, Deadline(60))

    connection = Connection(url)
    key, same = call([b"", b""])["cached_keys"][0]
    assert key == same
    for name in "keypoints", "scores", "descriptors":
        assert call([key, b""], **{name: getattr(features[0], name) / 2})["cached_keys"][0, 1] != key
    assert call([key, b""], image_size=np.array([360, 480], np.int32))["cached_keys"][0, 1] != key
    assert len(call([key, key])["matches0"][0]) == 200
    with pytest.raises(NotCached):
        call([key, b"unknown"])
    with pytest.raises(InputError, match="image 1 has no key and no keypoints1"):
        connection.infer("sift_cached", {"keys": np.array([[key, b""]], object)}, {}, Deadline(60))
    connection.close()


def packed(features):
    """As docs/reference/tensors.md tells other clients to."""
    arrays = features.keypoints, features.scores, features.descriptors
    return (
        b"MSF1" + struct.pack("<iiI", *features.image_size, len(features)) + b"".join(map(np.ndarray.tobytes, arrays))
    )


def test_a_request_takes_many_pairs_of_any_counts(url, features):
    def call(*rows):
        with contextlib.closing(Connection(url)) as connection:
            return connection.infer("sift_cached", {"keys": np.array(rows, object)}, {}, Deadline(60))

    short, long, empty = features[0], features[7], features[-1]
    first = call([packed(short), packed(long)], [b"@0", b"@0"], [packed(empty), b"@1"])
    again = call(*first["cached_keys"])
    assert len(set(first["cached_keys"].flat)) == 3
    for answer in first, again:
        assert (answer["matches0"].shape, answer["matches1"].shape) == ((3, len(short)), (3, len(long)))
        for row, pair in enumerate([(short, long), (short, short), (empty, long)]):
            expected = brute_force_ratio_test(*pair)
            for side, one in enumerate(pair):
                matches, scores = answer[f"matches{side}"][row], answer[f"matching_scores{side}"][row]
                np.testing.assert_array_equal(matches[: len(one)], expected[f"matches{side}"])
                assert (matches[len(one) :] == -1).all()
                assert not scores[len(one) :].any()

    key = first["cached_keys"][0, 0]
    with pytest.raises(NotCached, match="entries 1, 2 of keys") as caught:
        call([key, b"unknown"], [b"unknown", key])
    assert caught.value.entries == [1, 2]
    for entry, message in [
        (b"@1", "an earlier entry"),
        (b"@-1", "an earlier entry"),
        (b"MSF1", "has 4 bytes"),
        (packed(dataclasses.replace(short, descriptors=short.descriptors[:64])), "descriptors1 has width 64"),
        (packed(short)[:-4], "does not fit its 200 keypoints"),
        (packed(dataclasses.replace(short, scores=short.scores * np.inf)), "scores1 holds NaN or infinite"),
    ]:
        with pytest.raises(InputError, match=message):
            call([key, entry])


def test_clients_share_a_small_cache_in_two_instances(sift_repository, features, sent, quick, monkeypatch):
    monkeypatch.setenv(SIZE_VARIABLE, "1")
    config = sift_repository / "sift_pad/config.pbtxt"
    config.write_text(config.read_text().replace("count: 1", "count: 2"))
    pairs = list(combinations(features, 2))
    orders = [pairs, pairs[::-1], [pair[::-1] for pair in pairs]]
    parts = [f"sift_{role}" for role in ("cached", "pad", "matcher", "unpad")]

    def match_all(url, order):
        with Client(url) as client:
            return list(client.match_many(order, "sift"))

    with running_server(sift_repository, only=parts) as server:
        for results, order in zip(
            all_at_once([partial(match_all, server.url, order) for order in orders]), orders, strict=True
        ):
            assert_right(results, order)
        assert max(sent)[0] > 1
        assert sum(size for size, _ in sent) > 3 * len(pairs), "nothing was missed and sent again"

        # One after another, features that together are several times the size of both caches.
        large = [Features(np.ones((500, 2)), np.ones(500), np.full((128, 500), index), (9, 9)) for index in range(16)]
        sent.clear()
        with Client(server.url) as client:
            list(client.match_many([(one, one) for one in large * 2], "sift", in_flight=1))
        assert len(sent) >= 2 * len(large) + len(large) // 2


def test_the_async_client_has_every_method():
    for name, method in inspect.getmembers(Client, inspect.isfunction):
        assert (
            name.startswith("_")
            or inspect.signature(getattr(AsyncClient, name)).parameters.keys()
            == inspect.signature(method).parameters.keys()
        )


def test_async_calls_run_together_and_leave_the_loop_free(url, client, small, features):
    pairs = list(combinations(features[:5], 2))

    async def main():
        async with AsyncClient(url) as connected:
            calls = asyncio.gather(*(connected.match(*small, "sift") for _ in range(6)))
            turns = 0
            while not calls.done():
                turns += 1
                await asyncio.sleep(0)
            with pytest.raises(InputError, match="image is not an image"):
                await connected.extract(b"junk", "sift")
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(anext(connected.match_many([small], "sift")), 1e-4)
            return turns, calls.result(), [matches async for matches in connected.match_many(pairs, "sift")]

    before = batches_above_one(url, "sift~direct")
    turns, together, streamed = asyncio.run(main())
    assert turns > 10
    assert batches_above_one(url, "sift~direct") > before
    assert {len(matches) for matches in together} == {len(client.match(*small, "sift"))}
    assert_right(streamed, pairs)
    with pytest.raises(ServerUnavailable):
        asyncio.run(AsyncClient(f"127.0.0.1:{free_port()}").models())
