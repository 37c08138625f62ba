"""Command lines and input files for trtexec, Polygraphy and Triton, and what a failed check leaves for them."""

import base64
import io
import json
import shlex
import tempfile
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from matchserve_builder.convert.programs import BuiltProgram, Target
from matchserve_builder.plans.engine_choice import Engine
from matchserve_builder.triton import stock_backend
from matchserve_builder.triton.configs import converted_config
from matchserve_builder.triton.layout import name_from
from matchserve_plugins.library import PluginLibrary
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.engines import tf32
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import STOCK_BACKEND, TENSORRT_RTX
from matchserve_runtime.store.program import Program, Range
from matchserve_runtime.store.repository import CONFIG

ENDS = ("min", "opt", "max")


def polygraphy_json(samples: Iterable[Tensors]) -> bytes:
    """The samples as `polygraphy run --load-inputs` takes them."""

    def encoded(array: Array) -> dict[str, str]:
        np.save(stream := io.BytesIO(), array)
        return {"array": base64.b64encode(stream.getvalue()).decode(), "polygraphy_class": "ndarray"}

    return json.dumps([{name: encoded(array) for name, array in sample.items()} for sample in samples]).encode()


def lines_for_graph(file: Path, program: Program, engine: Engine, plugins: PluginLibrary | None) -> dict[str, str]:
    """By tool, the command that builds a plan from an ONNX file."""
    plan, limits = file.with_suffix(".plan"), _varying(program)
    shapes = [f"--{end}Shapes={_for_trtexec(limits, which)}" for which, end in enumerate(ENDS) if limits]
    trtexec = [f"--onnx={file}", *_strongly_typed(engine), *shapes, f"--saveEngine={plan}"]
    polygraphy = ["convert", file, "--convert-to=trt", "--strongly-typed", *_profile(limits), "-o", plan]
    return {"trtexec": _trtexec(engine, plugins, trtexec), "Polygraphy": _polygraphy(engine, plugins, polygraphy)}


def lines_for_plan(file: Path, conversion: Conversion, engine: Engine, plugins: PluginLibrary | None) -> dict[str, str]:
    """By tool, the command that loads a plan. The first two run it on random inputs of the usual shapes."""
    limits, loaded = _varying(conversion.program), None if plugins and plugins.is_embedded else plugins
    trtexec = [f"--loadEngine={file}", *([f"--shapes={_for_trtexec(limits, 1)}"] if limits else [])]
    polygraphy: list[object] = ["run", file, "--model-type=engine", "--trt"]
    polygraphy += ["--input-shapes", *_for_polygraphy(limits, 1)] if limits else []
    return {
        "trtexec": _trtexec(engine, loaded, trtexec),
        "Polygraphy": _polygraphy(engine, loaded, polygraphy),
        "Triton": _triton(file, conversion, engine, plugins),
    }


def _triton(file: Path, conversion: Conversion, engine: Engine, plugins: PluginLibrary | None) -> str:
    if engine.name == TENSORRT_RTX:
        return f"none, since its stock backend does not load the plans of {TENSORRT_RTX}"
    if reason := stock_backend.obstacle(conversion.program):
        return f"none, since {reason}"
    # Left to complete the config, the backend would batch along any first axis that varies.
    stock = replace(conversion, name=name_from(file), backend=STOCK_BACKEND)
    config = " ".join(converted_config(stock, None)[CONFIG].decode().partition("\n")[2].split())
    folder, server = Path("models", stock.name), ["tritonserver", "--model-repository=models"]
    if plugins:
        setting = "version-compatible=true" if plugins.is_embedded else f"plugins={plugins.self_registering}"
        server.append(f"--backend-config=tensorrt,{setting}")
    copy = _line(["install", "-D", "-m644", "--backup", "--", file, folder / "1" / stock_backend.PLAN_FILE])
    return f"{copy} && {_line(['printf', '%s', config])} > {_line([folder / CONFIG])} && {_line(server, engine)}"


def leave_evidence(
    original: onnx.ModelProto, built: BuiltProgram, inputs: Tensors, target: Target, tolerance: float
) -> str:
    """Save what repeats a failed check, and return the lines that say where it is and how to run it.

    The inputs may be private, so the folder is outside any repository, and only its owner can read it.
    """
    engine, program = target.engine, built.program
    # Where the plugins ran as Python, Polygraphy's TensorRT would need the library.
    needs_plugins = engine.builds_plans and bool(built.plugin_nodes)
    repaired = built.graph_for_tensorrt() if needs_plugins else deepcopy(built.graph)
    plugins = (target.plugins or PluginLibrary(Path("FOLDER"))) if needs_plugins else None
    for guard in [tensor for tensor in repaired.graph.output if tensor.name in program.guards]:
        repaired.graph.output.remove(guard)
    folder = Path(tempfile.mkdtemp(prefix="matchserve-check-"))
    before, after, given, expected = (
        folder / name for name in ("original.onnx", "repaired.onnx", "inputs.json", "expected.json")
    )
    before.write_bytes(original.SerializeToString())
    after.write_bytes(repaired.SerializeToString())
    given.write_bytes(polygraphy_json([inputs]))
    runner = ["--trt", "--strongly-typed", *_profile(_varying(program))] if engine.builds_plans else ["--onnxrt"]
    reference = ["polygraphy", "run", before, "--onnxrt", "--load-inputs", given, "--save-outputs", expected]
    compared = ["run", after, *runner, "--load-inputs", given, "--load-outputs", expected]
    compared += [f"--rtol={tolerance:g}", f"--atol={tolerance:g}"]
    return (
        f"The repaired model and the inputs are in {folder}, which only you can read. To compare with the original:\n"
        f"  {_line(reference)} && {_polygraphy(engine, plugins, compared)}"
    ) + "\nFOLDER is one that `matchserve plugins` has filled" * (needs_plugins and not target.plugins)


def _varying(program: Program) -> dict[str, Range]:
    """Both tools take the values of an input that decides a shape in the place of its shape."""
    open_ended = [spec.name for spec in program.inputs if any(isinstance(length, str) for length in spec.shape)]
    return {name: program.shapes[name] for name in open_ended} | program.values


def _for_trtexec(limits: Mapping[str, Range], which: int) -> str:
    quoted = {name: f"'{name}'" if ":" in name else name for name in limits}
    return ",".join(f"{quoted[name]}:{'x'.join(map(str, ends[which]))}" for name, ends in limits.items())


def _for_polygraphy(limits: Mapping[str, Range], which: int) -> list[str]:
    return [f"{name}:[{','.join(map(str, ends[which]))}]" for name, ends in limits.items()]


def _profile(limits: Mapping[str, Range]) -> list[str]:
    flags = [[f"--trt-{end}-shapes", *_for_polygraphy(limits, which)] for which, end in enumerate(ENDS) if limits]
    return [word for flag in flags for word in flag]


def _strongly_typed(engine: Engine) -> list[str]:
    """TensorRT for RTX has no other mode, and no such flag."""
    return [] if engine.name == TENSORRT_RTX else ["--stronglyTyped", "--noTF32"]


def _trtexec(engine: Engine, plugins: PluginLibrary | None, words: Iterable[object]) -> str:
    program = "tensorrt_rtx" if engine.name == TENSORRT_RTX else "trtexec"
    return _line([program, *words, *([f"--staticPlugins={plugins.self_registering}"] if plugins else [])], engine)


def _polygraphy(engine: Engine, plugins: PluginLibrary | None, words: Iterable[object]) -> str:
    line = _line(["polygraphy", *words, *(["--plugins", plugins.self_registering] if plugins else [])], engine)
    if engine.name != TENSORRT_RTX:
        return line
    # The library's folder has the name under which the parser of RTX looks for TensorRT.
    search = f"LD_LIBRARY_PATH={shlex.quote(str(plugins.folder))} " if plugins else ""
    return f"{search}POLYGRAPHY_USE_TENSORRT_RTX=1 {line}"


def _line(words: Iterable[object], engine: Engine | None = None) -> str:
    """A command for a shell, with the variable that the `engine`'s plans need, if any."""
    value = engine.tf32_override if engine and engine.builds_plans else None
    return ("" if value is None else f"{tf32.VARIABLE}={shlex.quote(value)} ") + shlex.join(map(str, words))
