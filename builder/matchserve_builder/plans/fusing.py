"""Decides whether a model gets fused kernels, and swaps its whole graphs for them."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import safetensors.numpy

from matchserve_builder.graphs.fused import Fused
from matchserve_builder.plans import networks
from matchserve_runtime.engines.gpu import LOWEST_FUSED_CAPABILITY, compute_capability
from matchserve_runtime.files import digest
from matchserve_runtime.store.manifest import ONNX_RUNTIME, PYTHON_BACKEND, Kernels, Manifest, StoredNetwork

# No tensor of the full size is stored, so a small canvas can take a batch that fills a GPU.
CANVASES = [[640, 480, 8], *networks.CANVASES[1:]]
_SIDES = {
    f"{side}_{by}": [n // by for n in networks.RANGES["extractor"][side]]
    for side in ("height", "width")
    for by in (4, 8)
}
RANGES = {"extractor": {"batch": [1, 2, 8], **_SIDES}, "matcher": networks.RANGES["matcher"]}


def with_kernels(
    manifest: Manifest, forms: Mapping[str, Callable[[], Fused]], report: Callable[[str], object]
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest to build, and the contents that change, by role and by file. Only a fused matcher counts."""
    if manifest.engine == ONNX_RUNTIME or "matcher" not in forms:
        return manifest, {}
    if obstacle := _obstacle(manifest):
        report(f"Fused kernels: no, because {obstacle}")
        return manifest, {}
    report(f"Fused kernels: for the {' and the '.join(forms)}")
    described, contents = dict(manifest.networks), dict[str, bytes]()
    for role, form in forms.items():
        described[role], files = _fuse(role, described[role], form())
        contents |= files
    canvases = CANVASES if "extractor" in forms else manifest.canvases
    return replace(manifest, networks=described, canvases=canvases), contents


def _obstacle(manifest: Manifest) -> str | None:
    capability = compute_capability()
    obstacles = {
        "--no-kernels was given": manifest.no_kernels,
        "they compute in fp16": manifest.precision != "fp16",
        "the stock backend runs plans alone": manifest.backend != PYTHON_BACKEND,
        "they need compute capability 8.0": capability is not None and capability < LOWEST_FUSED_CAPABILITY,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def _fuse(role: str, whole: StoredNetwork, fused: Fused) -> tuple[StoredNetwork, dict[str, bytes]]:
    graph, weights = fused.graph.SerializeToString(), safetensors.numpy.save(fused.weights)
    part = networks.describe(role, fused.graph, graph)
    kernels = Kernels(f"{role}.safetensors", digest(weights), part.inputs, part.outputs, RANGES[role])
    # Where the plan takes an input in fewer bits, so does the network.
    planned = {spec.name: spec for spec in part.inputs}
    inputs = [planned.get(spec.name, spec) for spec in whole.inputs]
    return replace(whole, sha256=part.sha256, inputs=inputs, kernels=kernels), {role: graph, kernels.file: weights}
