"""Our JPEG kernels beside nvJPEG, through nvImageCodec: from files in the host's memory to grey pixels on the GPU."""

from functools import partial
from itertools import cycle
from typing import Any

from nvidia import nvimgcodec

from cases import CASES, MAIN
from matchserve_runtime.devices.gpu import GpuDevice
from matchserve_runtime.imaging.photos import open_photo
from matchserve_runtime.ops.kernel_staging import KernelStaging
from matchserve_runtime.settings import Settings
from part import Part
from results import Measure

BACKENDS = {
    "its hardware decoder": nvimgcodec.BackendKind.HW_GPU_ONLY,
    "without that": nvimgcodec.BackendKind.HYBRID_CPU_GPU,
}
PAIRS = (1, 16)


def run(part: Part) -> None:
    device = GpuDevice(0)
    staging = KernelStaging(device.compute, device.feeders, device.allocate)
    grey = nvimgcodec.DecodeParams(color_spec=nvimgcodec.ColorSpec.GRAY, apply_exif_orientation=False)

    def ours(files: list[bytes]) -> None:
        verdicts = []
        for feeder, first in zip(cycle(range(len(device.feeders))), range(0, len(files), 2)):
            photos = [open_photo(file, Settings(1, 0, 0), "photo") for file in files[first : first + 2]]
            loaded = staging.load(feeder, [(staging.scan(photo), photo.view) for photo in photos], 1)
            verdicts.append(device.feeders[feeder].download({"verdicts": loaded.verdicts}))
        if not all(staging.decoded(row) for pending in verdicts for row in pending.result()["verdicts"]):
            raise RuntimeError("the kernels refused a file")

    def theirs(decoder: Any, files: list[bytes]) -> None:
        if any(image is None for image in decoder.decode(files, params=grey, cuda_stream=device.compute.stream.handle)):
            raise RuntimeError("nvImageCodec refused a file")
        device.compute.wait()

    decoders = {"our kernels": ours}
    for name, kind in BACKENDS.items():
        decoders[f"nvJPEG, {name}"] = partial(theirs, nvimgcodec.Decoder(backends=[nvimgcodec.Backend(kind)]))
    part.wait_for_turn()
    for case in [case for case in CASES if case.keypoints == MAIN.keypoints and case.photos(part.folder)[0].exists()]:
        files = [photo.read_bytes() for photo in case.photos(part.folder)]
        for name, decode in decoders.items():
            for pairs in PAIRS:
                detail = f"{name}, {2 * pairs} files a call"
                part.time(Measure.DECODING, partial(decode, files * pairs), None, pairs, case=case, detail=detail)
