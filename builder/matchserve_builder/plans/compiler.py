"""An ONNX graph to a TensorRT plan, with `tensorrt` or `tensorrt_rtx`."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from matchserve_plugins.library import PluginLibrary
from matchserve_runtime.engines import tensorrt_library
from matchserve_runtime.engines.gpu import TURING, compute_capability
from matchserve_runtime.errors import Failure
from matchserve_runtime.store.manifest import ONNX_RUNTIME, TENSORRT_RTX, StoredNetwork
from matchserve_runtime.store.program import Range


class ParserError(NamedTuple):
    node: str
    operator: str
    reason: str


class BuildRefused(Failure):
    """The parser took the graph, and the builder did not. `reason` is in TensorRT's words."""

    def __init__(self, file: str, reason: str, remedy: str) -> None:
        super().__init__(f"TensorRT could not build {file} ({reason}); {remedy}")
        self.reason = reason


class ParsedGraph:
    def __init__(self, engine: str, graph: bytes, plugins: PluginLibrary | None = None) -> None:
        self.engine, self.graph, self.plugins = engine, graph, plugins
        self._library = tensorrt_library.load(engine)
        api, logger = self._library.api, self._library.logger
        self._builder = api.Builder(logger)
        self._embedded = [str(plugins.embeddable)] if plugins and plugins.is_embedded else []
        for path in self._embedded:
            if not self._builder.get_plugin_registry().load_library(path):
                raise self._library.failure(f"load {path}", "run `matchserve plugins` again")
        # Strong typing makes TensorRT compute in the types written in the graph.
        self._network = self._builder.create_network(1 << int(api.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        # The parser owns the weights until the plan is built.
        self._parser = api.OnnxParser(self._network, logger)
        errors = [] if self._parser.parse(graph) else map(self._parser.get_error, range(self._parser.num_errors))
        logged = self._library.take_errors()
        self.errors = [ParserError(one.node_name(), one.node_operator(), _reason(one.desc(), logged)) for one in errors]

    def shape_inputs(self) -> list[str]:
        """The inputs whose values decide a shape."""
        inputs = map(self._network.get_input, range(self._network.num_inputs))
        return [tensor.name for tensor in inputs if not self.errors and tensor.is_shape_tensor]

    def build(self, file: str, shapes: Mapping[str, Range], values: Mapping[str, Range], precision: str) -> bytes:
        remedy = f"use --engine {ONNX_RUNTIME}, which runs on the CPU"
        if self.errors:
            reasons = "; ".join(f"{error.operator} {error.node}: {error.reason}" for error in self.errors)
            raise self._library.failure(f"read the graph for {file}: {reasons}", remedy)
        config = self._builder.create_builder_config()
        if precision == "fp32":
            config.clear_flag(self._library.api.BuilderFlag.TF32)
        if self._embedded:
            config.plugins_to_serialize = self._embedded
        if self.engine == TENSORRT_RTX and compute_capability() == TURING:
            # Unless it is named, a plan is for Ampere and later.
            config.num_compute_capabilities = 1
            config.set_compute_capability(self._library.api.ComputeCapability.SM75, 0)
        # No REQUIRE_USER_ALLOCATION on RTX: these plans can be captured without it, and with it TensorRT cannot size
        # scratch memory for the shapes in use, only for the largest of the profile.
        profile = self._builder.create_optimization_profile()
        for name, limits in shapes.items():
            if name in values:
                profile.set_shape_input(name, *values[name])
            else:
                profile.set_shape(name, *limits)
        config.add_optimization_profile(profile)

        plan = self._builder.build_serialized_network(self._network, config)
        if plan is None:
            raise BuildRefused(file, self._library.take_errors(), remedy)
        return bytes(plan)


def _reason(description: str, logged: str) -> str:
    """The parser's reason for refusing a node, without the failed assertion or the place in its source."""
    lines = [
        line for line in description.splitlines() if "cudaError" not in line and not line.startswith("Invalid Node")
    ]
    reason = lines[0] if lines else ""
    if re.search(r"rank is -1|: -1 != ", reason) and "Error Code" in logged:
        # A rank of -1 follows from an earlier error, which only the log has.
        reason = logged.partition("; ")[0]
    if re.search(r"plugin.* not found|failed to load \w+ plugin|Plugin not found", reason):
        return "this TensorRT has neither a layer nor a plugin for it"
    if "Internal Error" in reason:
        return "TensorRT fails on this form of it, often because an operand that decides a shape is no constant"
    # What precedes the sentence is a condition in C++, or the name of a method and an error code.
    reason = re.sub(r'^.*Error Code \d+: [\w ]+ \(|^.*&& "|^Assertion failed: .*?: |\.? In \S+ at /.*', "", reason)
    reason = re.sub(r"^[^:]*(==|!=|<=|>=).*?: ", "", reason).strip(' ."')
    return "not supported" if reason in ("", "false") or reason.startswith(("Op type", "No importer")) else reason


def build_plan(engine: str, graph: bytes, network: StoredNetwork, precision: str) -> bytes:
    planned = network.planned
    limits = [{name: lengths[which] for name, lengths in planned.ranges.items()} for which in range(3)]
    shapes = {spec.name: [list(spec.shape_at(lengths)) for lengths in limits] for spec in planned.inputs}
    return ParsedGraph(engine, graph).build(network.file, shapes, {}, precision)
