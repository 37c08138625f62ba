"""What is over a limit is refused before it takes memory, and what is legal does not add up to too much."""

import queue
import re
import resource
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from matchserve import InputError, images
from matchserve_runtime import memory
from matchserve_runtime.errors import BadInput
from matchserve_runtime.settings import (
    CPU_QUEUE_LENGTH,
    MAX_IMAGE_BYTES,
    MAX_KEYPOINTS,
    MAX_PARAMETER_LENGTH,
    MAX_PIXELS,
    MAX_QUEUE_LENGTH,
)
from matchserve_server.launch.server import running_server
from support.image_files import encoded
from support.plain import descendants, file_tensor, inputs_of
from support.running import ROOT

CAP = 4 * 10**9
WIDTH, HEIGHT = 50_000, 40_000


class Capped:
    """A server of its own. No process of it can allocate more than CAP, and tests hold their sum to it too."""

    def __init__(self, client, processes, photo):
        self.client, self.processes, self.photo = client, processes, photo
        for process in processes:
            process.rlimit(resource.RLIMIT_DATA, (CAP, CAP))

    def extract(self, content, **parameters):
        return self.client.infer("sift_extract", inputs_of({"image": file_tensor(content)}), parameters=parameters)

    def peak_while(self, work):
        """The most resident memory that the server took meanwhile, beyond what it had."""
        before = peak = self.resident()
        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(work)
            while not working.done():
                peak = max(peak, self.resident())
                time.sleep(0.005)
            working.result()
        assert peak < CAP
        return peak - before

    def resident(self):
        return sum(process.memory_info().rss for process in self.processes)

    def assert_refuses(self, message, request):
        """Gives the memory that refusing took."""

        def work():
            with pytest.raises(InferenceServerException, match=f"INVALID_ARGUMENT.*{message}"):
                request()

        taken = self.peak_while(work)
        assert self.extract(self.photo).as_numpy("scores").size > 50
        return taken

    def flood(self, model, requests, **parameters):
        """Sends all without waiting, and gives the errors."""
        outcomes = queue.SimpleQueue()
        for inputs in requests:
            self.client.async_infer(model, inputs, lambda result, error: outcomes.put(error), parameters=parameters)
        return [str(error) for error in (outcomes.get(timeout=300) for _ in requests) if error]


@pytest.fixture(scope="module")
def capped(repository, small):
    models = [path.name for path in repository.glob("sift_*")]
    others = descendants()
    with running_server(repository, only=models) as server, triton.InferenceServerClient(server.url) as client:
        yield Capped(client, descendants() - others, encoded(small[0][:120, :160], "PNG"))


def declaring_two_gigapixels(kind):
    """A sound file of 37x29 pixels, with other numbers in its header."""
    options = {"progressive": True, "xmp": b"<x/>"} if kind == "unusual JPEG" else {}
    content = encoded(np.zeros((29, 37), np.uint8), kind.split()[-1], **options)
    size = {
        "JPEG": lambda width, height: struct.pack(">HH", height, width),
        "PNG": lambda width, height: (
            (header := b"IHDR" + struct.pack(">II5B", width, height, 8, 0, 0, 0, 0))
            + struct.pack(">I", zlib.crc32(header))
        ),
        "TIFF": lambda width, height: struct.pack("<HHIIHHII", 256, 4, 1, width, 257, 4, 1, height),
        "BMP": lambda width, height: struct.pack("<ii", width, height),
        "PPM": lambda width, height: f"{width} {height}".encode(),
    }[kind.split()[-1]]
    return content.replace(size(37, 29), size(WIDTH, HEIGHT), 1)


def image_inputs(pixels):
    return inputs_of({"image": file_tensor(encoded(pixels, "PPM"))})


def random_features(count):
    shapes = {"keypoints": (count, 2), "scores": (count,), "descriptors": (128, count)}
    side = {name: np.random.default_rng(0).random((1, *shape), np.float32) for name, shape in shapes.items()}
    side["image_size"] = np.ones((1, 2), np.int32)
    return {f"{name}{index}": array for name, array in side.items() for index in (0, 1)}


@pytest.mark.parametrize("kind", ["JPEG", "unusual JPEG", "PNG", "TIFF", "BMP", "PPM"])
def test_a_small_file_that_declares_two_gigapixels(capped, kind):
    content = declaring_two_gigapixels(kind)
    assert len(content) < 3000
    assert capped.assert_refuses(f"is {WIDTH}x{HEIGHT}, over the limit", lambda: capped.extract(content)) < 20e6


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"resize": f"{WIDTH}x{HEIGHT}"}, "would be resized to .* over the limit"),
        ({"max_keypoints": MAX_KEYPOINTS + 1}, f"from 1 to {MAX_KEYPOINTS}"),
        ({"resize": "9" * 50_000}, "'resize' is over the limit"),
    ],
    ids=["pixels", "keypoints", "length"],
)
def test_settings_over_the_limits(capped, parameters, message):
    assert capped.assert_refuses(message, lambda: capped.extract(capped.photo, **parameters)) < 20e6


def test_too_many_keypoints(capped):
    inputs = inputs_of(random_features(20_000))
    capped.assert_refuses("20000 keypoints, over the limit", lambda: capped.client.infer("sift_features", inputs))


def test_too_many_bytes_from_a_plain_client(capped):
    content = capped.photo.ljust(MAX_IMAGE_BYTES + 1, b"\0")
    capped.assert_refuses(f"has {len(content):,} bytes, over the limit", lambda: capped.extract(content))


def test_our_client_refuses_too_many_bytes_without_reading_them(tmp_path):
    assert images.MAX_IMAGE_BYTES == MAX_IMAGE_BYTES
    with (tmp_path / "film.jpg").open("wb") as file:
        file.truncate(10**12)
    with pytest.raises(InputError, match=r"film\.jpg has 1,000,000,000,000 bytes, over the limit"):
        images.encode(tmp_path / "film.jpg", "image")


def test_our_client_compresses_an_array_that_would_not_fit(monkeypatch, greys):
    monkeypatch.setattr(images, "MAX_IMAGE_BYTES", greys[0].nbytes)
    content = images.encode(greys[0], "image")
    np.testing.assert_array_equal(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED), greys[0])


def test_a_legal_image_that_the_memory_cannot_hold(capped):
    # 256 megapixels in float colour.
    entries = [(256, 16_000), (257, 16_000), (258, 32), (277, 3)]
    content = struct.pack("<4sIH", b"II*\0", 8, len(entries))
    content += b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in entries) + bytes(4)
    assert capped.assert_refuses("more than the server has free", lambda: capped.extract(content)) < 20e6


def test_sift_refuses_what_the_cap_cannot_hold(capped):
    capped.assert_refuses("ask for a smaller resize", lambda: capped.extract(capped.photo, resize="5000x5000"))


def test_a_batch_of_large_legal_images_is_run_in_parts(capped):
    # Each is 100 MB once resized. SIFT then refuses it, which keeps this quick.
    errors, requests = [], [image_inputs(np.zeros((1, 1), np.uint8))] * 16
    taken = capped.peak_while(lambda: errors.extend(capped.flood("sift_extract", requests, resize=10_000)))
    assert sum("SIFT at 10000x10000" in error for error in errors) == 16
    assert 50e6 < taken < 500e6


@pytest.mark.parametrize("model", ["sift_extract", "sift_features"])
def test_overload_gets_busy_for_an_answer(capped, greys, model):
    if model == "sift_extract":
        slow, quick = image_inputs(cv2.resize(greys[0], (1400, 1000))), image_inputs(greys[0][:1, :1])
    else:
        slow, quick = inputs_of(random_features(MAX_KEYPOINTS)), inputs_of(random_features(2))
    errors = capped.flood(model, [slow] * 2 + [quick] * 4 * CPU_QUEUE_LENGTH)
    assert 0 < len(errors) <= 3 * CPU_QUEUE_LENGTH + 2
    assert all(re.search("UNAVAILABLE.*Exceeds maximum queue size", error) for error in errors)
    assert not capped.flood(model, [quick])


def test_threads_take_turns_when_their_images_would_not_fit_together(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda: 100)
    budget, together, working, totals = memory.MemoryBudget(), threading.Barrier(2, timeout=60), [], []

    def work(needed):
        with budget.reserving(needed):
            working.append(needed)
            if needed == 25:
                together.wait()
            time.sleep(0.01)
            totals.append(sum(working))
            working.remove(needed)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [25, 25]))
        totals.clear()
        list(pool.map(work, [30, 90, 30, 90, 30]))
    assert sorted(totals) == [30, 30, 30, 90, 90]
    with pytest.raises(BadInput, match="more than the server has free"):
        work(101)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/container\n",
            "sys/fs/cgroup/pod/memory.max": "9000\n",
            "sys/fs/cgroup/pod/memory.current": "5000\n",
            "sys/fs/cgroup/pod/memory.stat": "anon 4000\ninactive_file 700\n",
            "sys/fs/cgroup/pod/container/memory.max": "max\n",
            "sys/fs/cgroup/pod/container/memory.current": "4000\n",
            "sys/fs/cgroup/pod/container/memory.stat": "inactive_file 700\n",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n0::/\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9000\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "5000\n",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 700\n",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_free_memory_is_the_containers(tmp_path, files):
    assert memory.free_bytes(tmp_path) > psutil.virtual_memory().available / 2
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.free_bytes(tmp_path) == 4700


def test_the_manual_states_the_limits():
    page = (ROOT / "docs/reference/limits.md").read_text("utf-8")
    for limit in MAX_IMAGE_BYTES, MAX_PIXELS, MAX_KEYPOINTS, MAX_PARAMETER_LENGTH, MAX_QUEUE_LENGTH:
        assert f"| {limit:,} " in page
    assert f"or {CPU_QUEUE_LENGTH} for a network on a CPU" in page
