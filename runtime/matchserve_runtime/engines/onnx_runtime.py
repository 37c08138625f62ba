"""Runs an ONNX graph on the CPU."""

import contextlib
import functools
import os
import re
from typing import Any

from matchserve_runtime.arrays import Tensors
from matchserve_runtime.engines import denormals
from matchserve_runtime.errors import BadInput
from matchserve_runtime.memory import usable_cores

# ONNX Runtime reports usage to its maker unless this is set while it is imported.
NO_TELEMETRY = "ORT_DISABLE_TELEMETRY"


@functools.cache
def load_library() -> Any:
    was_set = NO_TELEMETRY in os.environ
    os.environ.setdefault(NO_TELEMETRY, "1")
    try:
        import onnxruntime
    finally:
        if not was_set:
            os.environ.pop(NO_TELEMETRY, None)
    return onnxruntime


def reason_of(error: BaseException) -> str:
    """ONNX Runtime's message without its codes and the places in its source."""
    codes = r"\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned while running |Status Message: "
    places = r"\S+\.(cc|h):\d+ [^(]*\([^)]*\)( const)?( \[with [^\]]*\])?"
    return " ".join(re.sub(f"{codes}|{places}", "", str(error)).split())


class Session:
    def __init__(self, graph: bytes, threads: int | None = None, *, flush_denormals: bool = False) -> None:
        onnxruntime = load_library()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or usable_cores()
        # Several Triton models share the cores and the memory, so an idle one must hold on to neither.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # This bridges the gap between two nodes. By default a thread spins for milliseconds on a core that others need.
        options.add_session_config_entry("session.intra_op.spin_duration_us", "100")
        self._run_options = onnxruntime.RunOptions()
        self._run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        options.enable_mem_pattern = False
        # Errors are raised, and need not be logged too.
        options.log_severity_level = self._run_options.log_severity_level = 4
        # The option covers ONNX Runtime's own threads. It would also change the caller's for good, the first time only.
        options.add_session_config_entry("session.set_denormal_as_zero", str(int(flush_denormals)))
        self._arithmetic = denormals.flushed if flush_denormals else contextlib.nullcontext
        with self._arithmetic():
            self._session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        self._outputs = [output.name for output in self._session.get_outputs()]

    def run(self, inputs: Tensors) -> Tensors:
        with self._arithmetic():
            return dict(zip(self._outputs, self._session.run(None, inputs, self._run_options), strict=True))

    def run_on_user_input(self, inputs: Tensors) -> Tensors:
        try:
            return self.run(inputs)
        except Exception as error:  # Its exceptions have no base class of their own.
            raise BadInput(f"these inputs do not fit the model ({reason_of(error)}); check their shapes") from error
