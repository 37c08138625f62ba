"""Two servers behind one client are restarted in turn, through a new version and its rollback."""

import contextlib
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from matchserve import Client
from matchserve_builder.triton.versions import set_default
from support.compare import best
from support.plain import PublicClient
from support.running import linked_copy, port_options
from support.serving import serving
from support.traffic import build_with_every_step_changed, tiny, traffic

CALLERS = 32


def test_no_request_fails_and_none_mixes_versions(builds, engine, small, tmp_path):
    def start(index, repository):
        return servers.enter_context(serving(repository, *ports[index]))

    def restart_in_turn(repository):
        for index, process in enumerate(processes):
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
            processes[index] = start(index, repository)

    def summary(matches):
        return matches.fingerprint, len(matches), float(matches.matching_scores0.sum())

    # Each stage has its own repository, as a new image or volume would, and links to the same files.
    before, images, began = builds.of("sift", engine=engine).repository, tiny(small), time.monotonic()
    ports = [port_options(), port_options()]
    with contextlib.ExitStack() as servers, ThreadPoolExecutor() as pool:
        starting = pool.map(start, (0, 1), [before] * 2)
        build_with_every_step_changed(upgraded := linked_copy(before, tmp_path / "upgraded"), engine, version=2)
        set_default(rolled_back := linked_copy(upgraded, tmp_path / "rolled-back"), "sift", 1)
        processes = list(starting)
        urls = [process.url for process in processes]
        client, public = (servers.enter_context(kind(urls)) for kind in (Client, PublicClient))
        pair = [best(client.extract(image), 4096) for image in images]
        kinds = {
            "direct": lambda: summary(client.match(*images)),
            "sift": lambda: summary(public.match(*images)),
            "sift_features": lambda: summary(public.match_features(*pair)),
            "sift_cached": lambda: summary(*client.match_many([pair])),
            "pinned": lambda: summary(public.match_features(*pair, model_version=1)),
            "sift_extract": lambda: len(public.extract(images[0])),
        }
        calls = {(kind, n): kinds[kind] for n in range(CALLERS) for kind in [list(kinds)[n % len(kinds)]]}
        old = kinds["sift"]()
        # A CPU would have no time left to start the servers.
        with traffic(calls, 0.02 if engine != "onnxruntime" else 1) as answers:
            restart_in_turn(before)
            restart_in_turn(upgraded)
            new = kinds["sift"]()
            restart_in_turn(rolled_back)

    assert new[0] != old[0]
    assert new[1] < old[1] - 2
    seen = Counter()
    for (kind, _), given in answers.items():
        if kind == "sift_extract":
            assert set(given) == {len(pair[0])}
            seen[kind, "either"] += len(given)
            continue
        for fingerprint, count, total in given:
            # Either version's step in the other's ensemble would change the count, or the scores by a tenth.
            assert (count, total) == pytest.approx({old[0]: old, new[0]: new}[fingerprint][1:], rel=0.01)
            seen[kind, "old" if fingerprint == old[0] else "new"] += 1
        assert given[-1][0] == old[0]
    print(f"{seen.total()} requests in {time.monotonic() - began:.0f} s: {dict(seen)}")
    assert {kind for kind, version in seen if version == "new"} == kinds.keys() - {"pinned", "sift_extract"}
