"""`matchserve convert`: from any ONNX file to a checked model in a Triton repository."""

import dataclasses
import importlib.metadata
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from matchserve_builder.assemble import UNCHECKED, Report
from matchserve_builder.convert import scatters, stock_plan, stored_samples
from matchserve_builder.convert.divergence import first_divergence
from matchserve_builder.convert.original import LARGEST, SMALLEST, USUAL, Original
from matchserve_builder.convert.profiles import Profile, find_profile, has_end
from matchserve_builder.convert.programs import Target, build_program, repair_for
from matchserve_builder.convert.reading import read_onnx
from matchserve_builder.convert.sample_files import read_inputs
from matchserve_builder.convert.triton_config import config_files
from matchserve_builder.triton import layout, ownership, stock_backend
from matchserve_builder.triton.installer import Claim
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.checks import samples
from matchserve_runtime.checks.samples import Sample, errors_on
from matchserve_runtime.engines.program import ProgramRunner
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.files import digest
from matchserve_runtime.store import conversion
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import ONNX_RUNTIME, PYTHON_BACKEND, Manifest, read_intact
from matchserve_runtime.store.program import Program
from matchserve_runtime.store.repository import VERSION, require_folder

TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2}


def convert(
    file: Path,
    repository: Path,
    *,
    name: str | None = None,
    engine: str = "auto",
    precision: str = "fp32",
    backend: str = PYTHON_BACKEND,
    shapes: Sequence[str] = (),
    values: Sequence[str] = (),
    inputs: Sequence[Path] = (),
    keep_inputs: bool = False,
    scatternd: str = "auto",
    tolerance: float | None = None,
    force: bool = False,
    overwrite: bool = False,
    report: Report = lambda _: None,
) -> Conversion:
    """The repository changes only once everything else has succeeded."""
    for flag, given, choices in ("--precision", precision, TOLERANCES), ("--scatternd", scatternd, scatters.MODES):
        if given not in choices:
            raise BadInput(f"{flag} is {given!r}; choose from {', '.join(choices)}")
    if tolerance is not None and not 0 <= tolerance < 1:
        raise BadInput(f"--tolerance is {tolerance}; give a relative error from 0 to under 1")
    if keep_inputs and not inputs:
        raise BadInput("--keep-inputs stores the samples of --inputs; give some, or leave it out")
    model, notes = read_onnx(file)
    source = digest(model.SerializeToString())
    name = layout.name_from(file) if name is None else name
    require_folder(repository)
    layout.require_usable_name(repository, name)
    given_inputs = [read_inputs(path, model) for path in inputs]
    profile = find_profile(model, shapes, values, given_inputs)
    target = Target(stock_backend.engine_for(backend, engine), precision, scatternd)
    report(f"Engine: {target.engine.name}, {target.engine.reason}")

    flags: dict[str, Sequence[object]] = {
        "name": [name],
        "shape": shapes,
        "values": values,
        "inputs": [path.absolute() for path in inputs if keep_inputs],
    }
    flags |= {"scatternd": [scatternd] * (scatternd != "auto")}
    flags |= {"tolerance": [] if tolerance is None else [tolerance]}
    arguments = [str(file.absolute()), *(f"--{flag}={value}" for flag, given in flags.items() for value in given)]
    arguments += ["--keep-inputs"] * keep_inputs
    fingerprint = _fingerprint(source, given_inputs, [*arguments, precision, backend], target)
    installed = None if force or overwrite else _installed(repository, name)
    if installed and installed.fingerprint == fingerprint:
        report(f"{name} in {repository} is up to date")
        return installed
    original = Original(_with_ranks(model, profile))
    claim = Claim(repository, name, partial(_has_same_source, file, source, original), overwrite)
    claim.require_allowed()

    repaired, repairs = repair_for(original, target)
    try:
        tried = _samples(original, profile, given_inputs, promised=bool(shapes))
    except MemoryError as error:
        raise BadInput(f"the largest shapes do not fit in memory ({error}); lower --shape") from error
    built = build_program(original, repaired, profile, tried, target, "model")
    notes += repairs + built.notes
    report("Changed:" + "".join(f"\n  {note}" for note in notes) if notes else "Changed: nothing")
    report("Takes: " + "; ".join(_described(*item) for item in profile.shapes.items()))
    private = bool(inputs) and not keep_inputs
    if private:
        arguments = _with_ranges(arguments, built.program)
    result = Conversion(
        name=name,
        arguments=arguments,
        engine=target.engine.name,
        engine_version=target.engine.version,
        precision=precision,
        gpu=target.engine.gpu,
        program=built.program,
        repairs=notes,
        tolerance=TOLERANCES[precision] if tolerance is None else tolerance,
        check=None,
        fingerprint=fingerprint,
        backend=stock_plan.place(built.program, backend, report),
        source=source,
        by_channel=True,
    )
    runner = None
    if target.engine.runs_here:
        runner = ProgramRunner(result, result.program, built.files)
        errors = _check(result, runner, original, repaired, profile, tried, target)
        flat = [output for output in errors if _is_flat(output, tried)]
        errors = {output: error for output, error in errors.items() if output not in flat}
        said = [f"{output} {error:.2g}" for output, error in errors.items()]
        said += [f"{output} not checked, since each sample gives one value throughout it" for output in flat]
        worst = "; ".join(said)
        report(f"Error against ONNX Runtime on {len(tried)} samples, with {result.tolerance:g} allowed: {worst}")
        result = dataclasses.replace(result, check=errors)
    else:
        report(UNCHECKED)
    stored = stored_samples.made_up(original, result, runner) if private else tried
    if private:
        report(f"Stored: {len(stored)} made-up samples for the check at each load, and nothing of --inputs")
    claim.replace(partial(_write, result, built.files, stored_samples.within_size(stored)), report)
    report(f"Installed {name} in {repository} ({result.computed_by})")
    return result


def _described(name: str, limits: list[list[int]]) -> str:
    low, _, high = ("x".join(map(str, shape)) or "scalar" for shape in limits)
    return f"{name} {low}" if low == high else f"{name} {low} to {high}"


def _fingerprint(source: str, inputs: list[Tensors], arguments: list[str], target: Target) -> str:
    engine = dataclasses.replace(target.engine, reason="")
    contents = [(array.shape, digest(array.tobytes())) for sample in inputs for array in sample.values()]
    return digest(repr((importlib.metadata.version("matchserve"), engine, arguments, source, contents)).encode())


def _with_ranges(arguments: list[str], program: Program) -> list[str]:
    """A command that names no samples must spell out the ranges that they gave."""
    varying = [spec.name for spec in program.inputs if any(isinstance(length, str) for length in spec.shape)]
    ranges = {"shape": {name: program.shapes[name] for name in varying}, "values": program.values}
    return [argument for argument in arguments if not argument.startswith("--shape=")] + [
        f"--{flag}={name}:" + ":".join("x".join(map(str, end)) for end in limits)
        for flag, own in ranges.items()
        for name, limits in own.items()
    ]


def _has_same_source(file: Path, source: str, original: Original, old: Manifest | Conversion, folder: Path) -> bool:
    """A file is the same source if it has only moved, or only been exported again."""
    if not isinstance(old, Conversion):
        return False
    if old.source == source or Path(old.arguments[0]).resolve() == file.resolve():
        return True
    return old.source is None and stored_samples.are_of(original, old, folder)


def _installed(repository: Path, name: str) -> Conversion | None:
    """Unless a file of it is missing or damaged."""
    folder = repository / name / VERSION
    try:
        installed = Conversion.read(folder)
        stored = samples.read_samples(installed, folder)
        for file, sha256 in installed.program.files.items():
            read_intact(folder / file, sha256, "")
    except Failure:
        return None
    files = [folder / file for file in _text_files(installed)]
    files += [folder.parent / file for file in (*config_files(installed, _warm_up(stored)), ownership.RECORD)]
    return installed if all(file.is_file() for file in files) else None


def _text_files(result: Conversion) -> dict[str, str]:
    adapter = {"model.py": layout.MODEL_PY} if result.backend == PYTHON_BACKEND else {}
    return {conversion.FILE_NAME: result.to_json(), **adapter}


def _with_ranks(model: onnx.ModelProto, profile: Profile) -> onnx.ModelProto:
    for tensor in model.graph.input:
        if not tensor.type.tensor_type.HasField("shape"):
            lengths = [None] * len(profile.shapes[tensor.name][USUAL])
            tensor.CopyFrom(onnx.helper.make_tensor_value_info(tensor.name, tensor.type.tensor_type.elem_type, lengths))
    return model


def _samples(original: Original, profile: Profile, given: list[Tensors], *, promised: bool) -> list[Sample]:
    """Both ends of the profile are always tried. They must work if the user `promised` them with --shape."""
    tried = [Sample(inputs, original.run(inputs)) for inputs in given] or [original.random_sample(profile, USUAL)]
    for end in SMALLEST, LARGEST:
        if not (given and has_end(profile, end, given)):
            try:
                tried.append(original.random_sample(profile, end, given))
            except BadInput:
                # Samples can be valid where the corners of the box around them are not.
                if promised or not given:
                    raise
    for name in tried[0].outputs:
        outputs = [sample.outputs[name] for sample in tried if sample.outputs[name].size]
        if outputs and not any(np.isfinite(output).any() for output in outputs):
            raise BadInput(f"{name} is NaN or infinite on every sample, which checks nothing; give other --inputs")
    return tried


def _is_flat(output: str, tried: list[Sample]) -> bool:
    arrays = [sample.outputs[output] for sample in tried if sample.outputs[output].size > 1]
    return bool(arrays) and all(array.min() == array.max() for array in arrays)


def _check(
    result: Conversion,
    runner: ProgramRunner,
    original: Original,
    repaired: onnx.ModelProto,
    profile: Profile,
    tried: list[Sample],
    target: Target,
) -> dict[str, float]:
    def convert_and_run(model: onnx.ModelProto, sample: Sample) -> Tensors:
        built = build_program(original, model, profile, [sample], target, "model")
        return ProgramRunner(result, built.program, built.files).run(sample.inputs)

    worst: dict[str, float] = {}
    for sample in tried:
        for name, error in errors_on(sample, runner.run).items():
            worst[name] = max(error, worst.get(name, 0))
            if not error <= result.tolerance:
                first = first_divergence(original, repaired, sample.inputs, result.tolerance, convert_and_run)
                where = f"The first tensor that diverges is {first}" if first else "No inner tensor diverges alone"
                remedy = "--precision fp32" if result.precision == "fp16" else f"--engine {ONNX_RUNTIME}"
                raise Failure(
                    f"{result.name} failed its check: {name} is off by {error:.2g}, and {result.tolerance:g} is "
                    f"allowed. {where}. Try {remedy}, real --inputs, or a wider --tolerance"
                )
    runner.stages.save_kernels()
    return {name: float(f"{error:.3g}") for name, error in worst.items()}


def _warm_up(stored: list[Sample]) -> Tensors | None:
    return stored[0].inputs if stored else None


def _write(result: Conversion, files: dict[str, bytes], stored: list[Sample], staging: Path) -> None:
    folder = staging / result.name / VERSION
    folder.mkdir(parents=True)
    for file, content in config_files(result, _warm_up(stored)).items():
        (folder.parent / file).parent.mkdir(exist_ok=True)
        (folder.parent / file).write_bytes(content)
    for file, content in (files | {file: text.encode() for file, text in _text_files(result).items()}).items():
        (folder / file).write_bytes(content)
    samples.save_samples(stored, result, folder)
