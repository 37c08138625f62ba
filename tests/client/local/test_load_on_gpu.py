"""`load` on a GPU, beside PyTorch. Each test has a new process, as a user's program does, and they share one build."""

import gc
import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from PIL import Image

import matchserve
from matchserve_runtime.devices import SCRATCH
from matchserve_runtime.engines import tf32
from support import authors

pytestmark = pytest.mark.gpu

PRESET = "lightglue-aliked"
SETTINGS = {"max_keypoints": 1024, "rotation": "none"}
MEGABYTE = 10**6
# Such bytes are NaN in every type of float.
POISON = 0xFF


def as_a_guest(function, photos):
    pair = [np.array(Image.open(photo).convert("RGB"))[:480, :640].copy() for photo in photos]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), forget_our_variable) as process:
        return process.submit(function, *pair).result()


def forget_our_variable():
    os.environ.pop(tf32.VARIABLE, None)


def load():
    return matchserve.load(PRESET, weights=authors.weights_of(PRESET), device="cuda")


def assert_same(found, expected):
    assert len(expected) > 200, expected
    for name in "keypoints0", "keypoints1", "matches0":
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name))


def assert_alike(found, expected):
    """A batch of another size may round otherwise."""
    ours, theirs = (np.hstack([matches.points0, matches.points1]) for matches in (found, expected))
    shared = np.count_nonzero(np.abs(ours[:, None] - theirs).max(axis=2).min(axis=1) <= 1.5)
    assert shared >= 0.94 * max(len(ours), len(theirs)) > 200, (shared, found, expected)


def timed_load(a, b):
    weights, start = authors.weights_of(PRESET), time.perf_counter()
    matcher = matchserve.load(PRESET, weights=weights)
    loaded = time.perf_counter()
    matches = matcher.match(a, b, **SETTINGS)
    print(f"{matcher}: load {loaded - start:.2f} s, first match {time.perf_counter() - loaded:.2f} s", flush=True)
    # A larger canvas moves the memory that the first one's recordings used.
    matcher.match(a, b, resize=1024, **SETTINGS)
    assert_same(matcher.match(a, b, **SETTINGS), matches)
    assert tf32.VARIABLE not in os.environ
    return matches


def test_a_second_load_and_the_fp16_bar(photos, builds):
    first, second = (as_a_guest(timed_load, photos) for _ in range(2))
    assert_same(second, first)
    assert first.computed_by.endswith("+kernels fp16+tf32")
    with matchserve.load(PRESET, repository=builds.of(PRESET).repository) as on_cpu:
        pair = [np.array(Image.open(photo).convert("RGB"))[:480, :640] for photo in photos]
        assert_alike(first, on_cpu.match(*pair, **SETTINGS))


def cuda_tensors(a, b):
    import torch

    matcher = load()
    expected, features = matcher.match(a, b, **SETTINGS), [matcher.extract(x, max_keypoints=1024) for x in (a, b)]
    first, second = (torch.from_numpy(x).cuda() for x in (a, b))
    records = [
        {"keypoints": x.keypoints, "descriptors": torch.tensor(x.descriptors.T[None]).cuda(), "image_size": (640, 480)}
        for x in features
    ]
    of_features = matcher.match(*features)
    # Every copy to the host goes through this.
    torch.Tensor.cpu = None
    for layout in lambda x: x, lambda x: x.permute(2, 0, 1).contiguous()[None] / 255, lambda x: (x / 255).half():
        assert_same(matcher.match(layout(first), layout(second), **SETTINGS), expected)
    assert_same(matcher.match(*records), of_features)

    def frames():
        for _ in range(6):
            # The buffer is blank until this stream has slept, and again as soon as it has been read.
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10**8)
                buffer.copy_(second)
                yield first, buffer
                buffer.zero_()

    stream, buffer = torch.cuda.Stream(), torch.zeros_like(second)
    torch.cuda.synchronize()
    for pair in frames():
        assert_same(matcher.match(*pair, **SETTINGS), expected)
    for matches in matcher.match_many(frames(), **SETTINGS):
        assert_alike(matches, expected)


def test_cuda_tensors_go_in_on_their_stream_with_no_copy_to_the_host(photos):
    as_a_guest(cuda_tensors, photos)


def beside_pytorch(a, b):
    import torch
    from cuda.bindings import driver

    def state():
        # New threads get new handles from cuBLAS and cuDNN, which read the environment again.
        with ThreadPoolExecutor(1) as thread:
            results = thread.submit(lambda: [x.cpu().numpy().tobytes() for x in (layer(image), matrix @ matrix)])
        limit = driver.cuCtxGetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE)[1]
        flags = torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32
        return results.result(), flags, int(driver.cuCtxGetCurrent()[1]), os.environ.get(tf32.VARIABLE), limit

    torch.backends.cuda.matmul.allow_tf32 = True
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(64, 64, 3).cuda().requires_grad_(False)
    image, matrix = torch.randn(1, 64, 99, 99).cuda(), torch.randn(512, 512).cuda()
    *before, stack = state()
    with load() as matcher, ThreadPoolExecutor(8) as pool:
        expected = matcher.match(a, b, **SETTINGS)
        for matches in pool.map(lambda _: matcher.match(a, b, **SETTINGS), range(40)):
            assert_alike(matches, expected)
        assert state()[:-1] == tuple(before)
        assert forked_call_fails(matcher, a)
    *after, later_stack = state()
    # The driver itself enlarges the stacks for a kernel that needs more.
    assert (after, later_stack >= stack) == (before, True)


def forked_call_fails(matcher, image):
    if not (child := os.fork()):
        try:
            matcher.extract(image)
        except matchserve.MatchserveError as error:
            os._exit(0 if "'spawn'" in str(error) else 1)
        os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def test_threads_share_it_and_pytorch_gives_what_it_gave(photos):
    as_a_guest(beside_pytorch, photos)


def new_shapes(a, b):
    with load() as matcher, ThreadPoolExecutor(8) as pool:
        for count in 1024, 2048, 4096:
            # These photos keep the extractor at work while the matcher meets its first batch of each size.
            settings = SETTINGS | {"resize": 1600, "max_keypoints": count}
            expected = matcher.match(a, b, **settings)
            for call in [pool.submit(matcher.match, a, b, **settings) for _ in range(16)]:
                assert_alike(matches := call.result(), expected)
                np.testing.assert_array_equal(matches.keypoints0, expected.keypoints0)
                np.testing.assert_array_equal(matches.keypoints1, expected.keypoints1)


def test_preparing_a_shape_spoils_no_work_in_flight(photos):
    as_a_guest(new_shapes, photos)


def poisoned_workspace(a, b):
    from cuda.bindings import driver

    from matchserve_plugins.kernels import checked
    from matchserve_runtime.devices.gpu import GpuDevice

    def poisoned(device, network, lengths, tensors=GpuDevice.tensors):
        at = tensors(device, network, lengths)
        workspace = at[SCRATCH].memory
        checked(driver.cuMemsetD8Async(workspace.address, POISON, workspace.size, device.compute.stream.handle))
        return at

    with load() as matcher:
        expected = matcher.match(a, b, **SETTINGS)
        GpuDevice.tensors = poisoned
        assert_same(matcher.match(a, b, **SETTINGS), expected)


def test_no_network_reads_what_an_earlier_run_left_in_the_workspace(photos):
    as_a_guest(poisoned_workspace, photos)


def memory(a, b):
    import torch

    def used():
        free, total = torch.cuda.mem_get_info()
        return np.array([psutil.Process().memory_info().rss, total - free]) // MEGABYTE

    def track(count):
        frames = ((keyframe if n % 2 else first, second.roll(n % 9, 1)) for n in range(count))
        assert min(map(len, matcher.match_many(frames, **SETTINGS))) > 200
        return used()

    first, second = (torch.from_numpy(x).cuda() for x in (a, b))
    empty, matcher = used(), load()
    keyframe = matcher.extract(first, max_keypoints=1024)
    warm, late = track(1000), track(10_000)
    matcher.close()
    torch.cuda.empty_cache()
    closed, matcher = used(), load()
    matcher.match(a, b, **SETTINGS)
    matcher = None
    gc.collect()
    collected = used()
    print(f"Host and GPU MB: {empty} empty, {warm} warm, {late} after 10,000, {closed} closed, {collected} collected")
    assert (late - warm < 64).all()
    # The kernels' code stays loaded.
    assert closed[1] - empty[1] < (late[1] - empty[1]) / 2
    assert collected[1] - closed[1] < 32
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("matchserve-")]


@pytest.mark.alone
def test_memory_is_flat_over_10000_frames_and_is_given_back(photos):
    as_a_guest(memory, photos)
