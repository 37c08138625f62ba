"""The one description of a converted model."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from matchserve_runtime.store.manifest import PYTHON_BACKEND, TF32_OFF, StoredModel, read_json
from matchserve_runtime.store.program import Program

FORMAT_VERSION = 3
FILE_NAME = "conversion.json"
# In the config, for `matchserve bench`: JSON with a usual request's `shapes` and `values`, and `computed_by`.
USUAL_REQUEST_PARAMETER = "matchserve_usual_request"


@dataclass(frozen=True)
class Conversion(StoredModel):
    name: str
    # What followed `matchserve convert`, apart from the flags that have fields below.
    arguments: list[str]
    engine: str
    engine_version: str | None
    precision: str
    # The GPU that ran the check.
    gpu: str | None
    program: Program
    # What was changed in the graph.
    repairs: list[str]
    tolerance: float
    # The worst error of each output. None marks plans that have not run yet.
    check: dict[str, float] | None
    # Covers everything that the conversion depended on.
    fingerprint: str
    backend: str = PYTHON_BACKEND
    # SHA-256 of the ONNX model. Versions 1 and 2 have none.
    source: str | None = None
    # Whether `tolerance` was met by every channel of an output, and not just by the whole of it.
    by_channel: bool = False
    # Whether the rows of the first axis are independent, so that Triton joins requests along it.
    batched: bool = False
    tf32_override: str | None = TF32_OFF
    # For the stock backend: the plugin library beside the plan, and the outputs that are shape tensors.
    plugin_library: str | None = None
    shape_outputs: list[str] = field(default_factory=list)
    # Whether the plan holds the plugin library, which TensorRT then runs.
    embeds_plugins: bool = False

    @property
    def command(self) -> list[str]:
        return ["convert", *self.arguments]

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1) + "\n"

    @classmethod
    def read(cls, folder: Path) -> "Conversion":
        return read_json(cls, folder / FILE_NAME, FORMAT_VERSION, "convert")
