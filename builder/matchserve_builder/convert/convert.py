"""`matchserve convert`: from any ONNX file to a checked model in a Triton repository."""

import dataclasses
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from matchserve_builder.convert import batching, scatters, stored_samples
from matchserve_builder.convert.coupling import fit_coupled
from matchserve_builder.convert.divergence import first_divergence
from matchserve_builder.convert.original import LARGEST, SMALLEST, USUAL, Original
from matchserve_builder.convert.other_tools import leave_evidence
from matchserve_builder.convert.profiles import Profile, find_profile, has_end
from matchserve_builder.convert.programs import BuiltProgram, Target, build_program, repair_for
from matchserve_builder.convert.reading import read_onnx
from matchserve_builder.convert.sample_files import read_samples
from matchserve_builder.flow import VERSION, Build
from matchserve_builder.plans.plugins import plugins_in
from matchserve_builder.request import Request
from matchserve_builder.triton import layout, stock_backend
from matchserve_runtime.arrays import Tensors
from matchserve_runtime.checks.samples import Sample, errors_on
from matchserve_runtime.engines.program import ProgramRunner
from matchserve_runtime.errors import BadInput, Failure
from matchserve_runtime.files import digest
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import ONNX_RUNTIME, STOCK_BACKEND
from matchserve_runtime.store.program import Program
from matchserve_runtime.store.stored import Description

TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2}


def convert(file: Path, repository: Path, **options: Any) -> Conversion:
    """Convert an ONNX model unless it is up to date, and return its description.

    Args:
        file: The model.
        repository: The Triton model repository, which need not exist yet.
        options: The fields of `ConvertRequest`, and those of `Request`.
    """
    return ConvertBuild(file, repository, ConvertRequest(**options)).run()


@dataclasses.dataclass(frozen=True)
class ConvertRequest(Request):
    """The options that only `convert` has.

    Attributes:
        shapes: The shapes of the inputs that vary, each as INPUT:MIN:OPT:MAX.
        values: Likewise, the values of integer inputs that decide a shape.
        inputs: Samples to check on and take shapes from: NumPy's files, Polygraphy's JSON or photos. Else random ones.
        keep_inputs: Store those samples with the model, for the check at each load.
        scatternd: Who computes scatters: "auto", "plugin" or "native".
        plugins: The folder of the plugin library, for the stock backend or for `export`.
        no_batching: Run each request alone, even if the model's rows are independent.
        tolerance: The relative error allowed. By default, that of `TOLERANCES` for the precision.
    """

    shapes: Sequence[str] = ()
    values: Sequence[str] = ()
    inputs: Sequence[Path] = ()
    keep_inputs: bool = False
    scatternd: str = "auto"
    plugins: Path | None = None
    no_batching: bool = False
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.scatternd not in scatters.MODES:
            raise BadInput(f"--scatternd is {self.scatternd!r}; choose from {', '.join(scatters.MODES)}")
        if self.tolerance is not None and not 0 <= self.tolerance < 1:
            raise BadInput(f"--tolerance is {self.tolerance}; give a relative error from 0 to under 1")
        if self.keep_inputs and not self.inputs:
            raise BadInput("--keep-inputs stores the samples of --inputs; give some, or leave it out")

    @property
    def flags(self) -> list[str]:
        """These options as a rebuild command spells them. Samples that are not kept are not named either."""
        flags: dict[str, Sequence[object]] = {
            "shape": self.shapes,
            "values": self.values,
            "inputs": [path.absolute() for path in self.inputs if self.keep_inputs],
            "scatternd": [] if self.scatternd == "auto" else [self.scatternd],
            "plugins": [self.plugins.absolute()] if self.plugins else [],
            "tolerance": [] if self.tolerance is None else [self.tolerance],
        }
        words = [f"--{flag}={value}" for flag, values in flags.items() for value in values]
        return words + ["--keep-inputs"] * self.keep_inputs + ["--no-batching"] * self.no_batching


class ConvertBuild(Build[Conversion]):
    request: ConvertRequest

    def __init__(self, file: Path, repository: Path, request: ConvertRequest) -> None:
        self._model, self._notes = read_onnx(file)
        super().__init__(repository, request, layout.name_from(file))
        self._file, self._source = file, digest(self._model.SerializeToString())
        self._users_inputs = read_samples(request.inputs, self._model, request.shapes, request.values)
        self._profile = find_profile(self._model, request.shapes, request.values, self._users_inputs)
        self._target = self._choose_target()
        self._arguments = [str(file.absolute()), f"--name={self.name}", *request.flags]
        self.inputs = self.fingerprint()

    def _choose_target(self) -> Target:
        request = self.request
        if request.plugins and request.backend != STOCK_BACKEND:
            raise BadInput(f"--plugins is for --out and --backend {STOCK_BACKEND}; give one of them, or leave it out")
        plugins = plugins_in(request.plugins, self.engine) if request.plugins else None
        return Target(self.engine, request.precision or "fp32", request.scatternd, bool(plugins), plugins)

    @cached_property
    def _original(self) -> Original:
        return Original(_with_ranks(self._model, self._profile))

    def has_same_source(self, stored: Description, folder: Path) -> bool:
        """A file is the same source if it has only moved, or only been exported again."""
        if not isinstance(stored, Conversion):
            return False
        if stored.source == self._source or Path(stored.arguments[0]).resolve() == self._file.resolve():
            return True
        return stored.source is None and stored_samples.are_of(self._original, stored, folder)

    def fingerprint(self) -> str:
        engine = dataclasses.replace(self.engine, reason="")
        arguments = [
            *self._arguments,
            self._target.precision,
            self.request.backend,
            f"batching {not self.request.no_batching}",
        ]
        arrays = [(array.shape, digest(array.tobytes())) for sample in self._users_inputs for array in sample.values()]
        arguments += map(digest, stock_backend.library_files(self._target.plugins).values())
        return digest(repr((VERSION, engine, arguments, self._source, arrays)).encode())

    def make(self) -> tuple[Conversion, layout.Files]:
        result, built, tried, runner = self._convert()
        result = dataclasses.replace(result, batched=self._is_batched(result))
        result, files = stock_backend.completed(result, built.files, self._target.plugins, bool(built.plugin_nodes))
        private = bool(self.request.inputs) and not self.request.keep_inputs
        stored = stored_samples.made_up(self._original, result, runner) if private else tried
        if private:
            self.report(f"Stored: {len(stored)} made-up samples for the check at each load, and nothing of --inputs")
        return result, layout.converted_files(result, files, stored_samples.within_size(stored))

    def _is_batched(self, result: Conversion) -> bool:
        if self.request.no_batching or result.backend == STOCK_BACKEND:
            reason: str | None = (
                "--no-batching was given" if self.request.no_batching else "it runs on the stock backend"
            )
        else:
            reason = batching.obstacle(self._original, self._profile, self._users_inputs)
        self.report(f"Batching: no, because {reason}" if reason else "Batching: yes, since its rows are independent")
        return reason is None

    def _convert(self) -> tuple[Conversion, BuiltProgram, list[Sample], ProgramRunner | None]:
        """Repair, build and check. The samples are those of the check, and there is a runner if it ran."""
        request, original, target = self.request, self._original, self._target
        repaired, repairs = repair_for(original, target)
        try:
            profile, coupled = fit_coupled(original, self._profile, self._users_inputs)
            tried = _samples(original, profile, self._users_inputs, promised=bool(request.shapes))
        except MemoryError as error:
            raise BadInput(f"the largest shapes do not fit in memory ({error}); lower --shape") from error
        self._profile = profile
        built = build_program(original, repaired, profile, tried, target, "model")
        notes = self._notes + repairs + built.notes + ([coupled] if coupled else [])
        self.report("Changed:" + "".join(f"\n  {note}" for note in notes) if notes else "Changed: nothing")
        self.report("Takes: " + "; ".join(_described(*item) for item in profile.shapes.items()))
        if profile.pinned:
            self.report(
                "Pinned: the model leaves axes open to which --inputs give one length, and it will take no other; "
                f"add samples of other sizes, or `{' '.join(profile.pinned.values())}`, with sizes that suit you"
            )
        private = bool(request.inputs) and not request.keep_inputs
        result = Conversion(
            name=self.name,
            arguments=_with_ranges(self._arguments, built.program) if private else self._arguments,
            engine=self.engine.name,
            engine_version=self.engine.version,
            precision=target.precision,
            gpu=self.engine.gpu,
            program=built.program,
            repairs=notes,
            tolerance=TOLERANCES[self.engine.rounds_like(target.precision)]
            if request.tolerance is None
            else request.tolerance,
            check=None,
            fingerprint=self.fingerprint(),
            backend=stock_backend.backend_for_program(built.program, request.backend, self.report),
            source=self._source,
            by_channel=True,
            embeds_plugins=bool(built.plugin_nodes and target.plugins and target.plugins.is_embedded),
            tf32_override=self.engine.tf32_override,
        )
        runner = ProgramRunner(result, result.program, built.files) if self.engine.runs_here else None
        if runner:
            result = dataclasses.replace(result, check=self._check(result, runner, repaired, built, tried))
        return result, built, tried, runner

    def _check(
        self,
        result: Conversion,
        runner: ProgramRunner,
        repaired: onnx.ModelProto,
        whole: BuiltProgram,
        tried: list[Sample],
    ) -> dict[str, float]:
        """The worst error of each output that the samples can judge. Too large an error is a failure."""
        original = self._original

        def convert_and_run(model: onnx.ModelProto, sample: Sample) -> Tensors:
            built = build_program(original, model, self._profile, [sample], self._target, "model")
            return ProgramRunner(result, built.program, built.files).run(sample.inputs)

        worst: dict[str, float] = {}
        for sample in tried:
            for name, error in errors_on(sample, runner.run).items():
                worst[name] = max(error, worst.get(name, 0))
                if not error <= result.tolerance:
                    first = first_divergence(original, repaired, sample.inputs, result.tolerance, convert_and_run)
                    where = f"The first tensor that diverges is {first}" if first else "No inner tensor diverges alone"
                    remedy = "--precision fp32" if result.precision == "fp16" else f"--engine {ONNX_RUNTIME}"
                    evidence = leave_evidence(original.model, whole, sample.inputs, self._target, result.tolerance)
                    raise Failure(
                        f"{result.name} failed its check: {name} is off by {error:.2g}, and {result.tolerance:g} is "
                        f"allowed. {where}. Try {remedy}, real --inputs, or a wider --tolerance.\n{evidence}"
                    )
        runner.stages.save_kernels()
        errors = {name: float(f"{error:.3g}") for name, error in worst.items() if not _is_flat(name, tried)}
        said = [f"{name} {error:.2g}" for name, error in errors.items()]
        said += [
            f"{name} not checked, since each sample gives one value throughout it"
            for name in worst
            if name not in errors
        ]
        self.report(
            f"Error against ONNX Runtime on {len(tried)} samples, with {result.tolerance:g} allowed: {'; '.join(said)}"
        )
        return errors


def _described(name: str, limits: list[list[int]]) -> str:
    low, _, high = ("x".join(map(str, shape)) or "scalar" for shape in limits)
    return f"{name} {low}" if low == high else f"{name} {low} to {high}"


def _with_ranges(arguments: list[str], program: Program) -> list[str]:
    """A command that names no samples must spell out the ranges that they gave."""
    varying = [spec.name for spec in program.inputs if any(isinstance(length, str) for length in spec.shape)]
    ranges = {"shape": {name: program.shapes[name] for name in varying}, "values": program.values}
    return [argument for argument in arguments if not argument.startswith("--shape=")] + [
        f"--{flag}={name}:" + ":".join("x".join(map(str, end)) for end in limits)
        for flag, by_input in ranges.items()
        for name, limits in by_input.items()
    ]


def _with_ranks(model: onnx.ModelProto, profile: Profile) -> onnx.ModelProto:
    for tensor in model.graph.input:
        if not tensor.type.tensor_type.HasField("shape"):
            lengths = [None] * len(profile.shapes[tensor.name][USUAL])
            tensor.CopyFrom(onnx.helper.make_tensor_value_info(tensor.name, tensor.type.tensor_type.elem_type, lengths))
    return model


def _samples(original: Original, profile: Profile, users_inputs: list[Tensors], *, promised: bool) -> list[Sample]:
    """Both ends of the profile are always tried. They must work if the user `promised` them with --shape."""
    tried = [Sample(inputs, original.run(inputs)) for inputs in users_inputs] or [
        original.random_sample(profile, USUAL)
    ]
    for end in SMALLEST, LARGEST:
        if not (users_inputs and has_end(profile, end, users_inputs)):
            try:
                tried.append(original.random_sample(profile, end, users_inputs))
            except BadInput:
                # Samples can be valid where the corners of the box around them are not.
                if promised or not users_inputs:
                    raise
    for name in tried[0].outputs:
        outputs = [sample.outputs[name] for sample in tried if sample.outputs[name].size]
        if outputs and not any(np.isfinite(output).any() for output in outputs):
            raise BadInput(f"{name} is NaN or infinite on every sample, which checks nothing; give other --inputs")
    return tried


def _is_flat(output: str, tried: list[Sample]) -> bool:
    arrays = [sample.outputs[output] for sample in tried if sample.outputs[output].size > 1]
    return bool(arrays) and all(array.min() == array.max() for array in arrays)
