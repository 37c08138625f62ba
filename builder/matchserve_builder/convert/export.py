"""`matchserve convert --out`: one ONNX file or one plan, for tools that know nothing of matchserve."""

import dataclasses
from pathlib import Path
from typing import Any

from matchserve_builder.convert import other_tools
from matchserve_builder.convert.convert import ConvertBuild, ConvertRequest
from matchserve_builder.convert.programs import Target
from matchserve_builder.convert.support import require_supported
from matchserve_builder.plans.engine_choice import Engine, choose_engine
from matchserve_builder.plans.plugins import plugins_in
from matchserve_builder.triton.stock_backend import with_shape_outputs
from matchserve_runtime.engines import tensorrt_library
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.files import require_writable, write_atomically
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import ONNX_RUNTIME, PYTHON_BACKEND, TENSORRT_RTX

GRAPH_SUFFIX, PLAN_SUFFIXES = ".onnx", (".plan", ".engine", ".trt")


def export(file: Path, out: Path, *, embed_plugins: bool = False, **options: Any) -> Conversion:
    """Convert an ONNX model to one file with the model's own inputs and outputs, and return its description.

    Args:
        file: The model.
        out: The file to write: a repaired graph if it ends in .onnx, or a plan if in .plan, .engine or .trt.
        embed_plugins: Store the library of `plugins` inside the plan.
        options: The fields of `ConvertRequest` and of `Request`, but for those that describe a Triton model.
    """
    return Export(file, out, ConvertRequest(**options), embed_plugins).run()


class Export(ConvertBuild):
    def __init__(self, file: Path, out: Path, request: ConvertRequest, embed_plugins: bool) -> None:
        self._out, self._is_plan, self._embeds = out, out.suffix.lower() in PLAN_SUFFIXES, embed_plugins
        self._require_sensible(file, request)
        engine = self._choose_engine(request.engine)
        super().__init__(file, out.parent, dataclasses.replace(request, engine=engine.name))
        self.engine = engine

    def _require_sensible(self, file: Path, request: ConvertRequest) -> None:
        out = self._out
        if out.is_dir() or not (self._is_plan or out.suffix.lower() == GRAPH_SUFFIX):
            raise BadInput(f"--out {out} names no kind of file that convert writes; end it in .onnx or .plan")
        if request.name or request.keep_inputs or request.backend != PYTHON_BACKEND:
            raise BadInput("--name, --backend and --keep-inputs describe a Triton model; leave them out, or --out")
        if self._embeds and not (self._is_plan and request.plugins):
            raise BadInput("--embed-plugins stores a library inside a plan; give --plugins and --out F.plan")
        if request.scatternd == "plugin" and not request.plugins:
            raise BadInput("other tools need the plugin as a library; run `matchserve plugins`, and give --plugins")
        if out.resolve() in {path.resolve() for path in (file, *request.inputs)}:
            raise BadInput(f"--out {out} would overwrite an input of this command; choose another name")
        if out.exists() and not request.overwrite:
            raise BadInput(f"{out} exists; choose another --out, or replace it with --overwrite")
        require_writable(out, "--out")

    def _choose_engine(self, asked: str) -> Engine:
        # A graph is made for any TensorRT, unless one was named. It is checked on the CPU.
        if not self._is_plan:
            self._reader = choose_engine(ONNX_RUNTIME if asked == "auto" else asked, for_other_tools=True)
            return Engine(ONNX_RUNTIME, "for the check")
        if asked == ONNX_RUNTIME:
            raise BadInput(f"{ONNX_RUNTIME} makes no plans; leave out --engine, or write --out F.onnx")
        if not (engine := choose_engine(asked, for_other_tools=True)).builds_plans:
            if not tensorrt_library.is_installed(TENSORRT_RTX):
                install = tensorrt_library.install_command(TENSORRT_RTX)
                raise Failure(f"no engine here builds plans; run {install}, or write --out F.onnx")
            engine = dataclasses.replace(choose_engine(TENSORRT_RTX, for_other_tools=True), reason="which needs no GPU")
        self._reader = engine
        return engine

    def _choose_target(self) -> Target:
        request = self.request
        plugins = plugins_in(request.plugins, self._reader, embed=self._embeds) if request.plugins else None
        return Target(self.engine, request.precision or "fp32", request.scatternd, standalone=True, plugins=plugins)

    def run(self) -> Conversion:
        """Convert and check the model, and write the file only once all that has succeeded."""
        reader, version = self._reader, f" {self.engine.version}" if self._is_plan else ""
        self.report(f"Engine: {self.engine.name}{version}, {self.engine.reason}")
        result, built, _, _ = self._convert()
        plugins = self._target.plugins if built.plugin_nodes else None
        if self._is_plan:
            (content,) = built.files.values()
            lines = other_tools.lines_for_plan(self._out, with_shape_outputs(result, content), reader, plugins)
        else:
            require_supported(built.graph, reader)
            content = built.graph_for_tensorrt().SerializeToString()
            lines = other_tools.lines_for_graph(self._out, result.program, reader, plugins)
        if not self.engine.runs_here:
            self.report("Unchecked: there is no GPU to run the plan on. With --out F.onnx, its graph is checked here")
        if self.engine.allows_tf32:
            self.report(
                f"TF32: allowed, since {TENSORRT_RTX} forbids it only by a variable that every loader would need"
            )
        write_atomically(self._out, content)
        purpose = f"It loads only in {reader.name} {reader.version}" if self._is_plan else "To build a plan from it"
        self.report(f"Wrote {self._out}. {purpose}:" + "".join(f"\n  {tool}: {line}" for tool, line in lines.items()))
        return result
