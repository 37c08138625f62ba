"""The user's model as ONNX Runtime computes it, which is what every conversion is held to."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from matchserve_builder.convert import reductions, repairs
from matchserve_builder.convert.dataflow import all_nodes, with_outputs
from matchserve_builder.convert.profiles import Profile
from matchserve_builder.convert.reading import spec_of
from matchserve_builder.reference import views
from matchserve_runtime.arrays import Array, Tensors
from matchserve_runtime.checks.samples import Sample
from matchserve_runtime.engines.onnx_runtime import Session, reason_of
from matchserve_runtime.errors import BadInput

# Integers are often indices, so these bounds are tried in turn until the model runs.
INTEGER_BOUNDS = (1000, 100, 16, 8, 4, 2, 1)
SMALLEST_IMAGE_SIDE = 16
SMALLEST, USUAL, LARGEST = range(3)


class Original:
    def __init__(self, model: onnx.ModelProto) -> None:
        valid, notes = repairs.apply(repairs.FOR_VALIDITY, model)
        self.model, restored = reductions.restore(valid)
        self.repairs = notes + restored
        self.inputs = [spec_of(tensor) for tensor in model.graph.input]
        self._sessions: dict[tuple[str, ...], Session] = {}

    def run(self, inputs: Tensors, tensors: Iterable[str] | None = None) -> Tensors:
        """The outputs, or any other tensors."""
        names = tuple([output.name for output in self.model.graph.output] if tensors is None else tensors)
        if names not in self._sessions:
            self._sessions = {names: open_session(with_outputs(self.model, names))}
        return self._sessions[names].run_on_user_input(inputs)

    def random_sample(self, profile: Profile, which: int, samples: Sequence[Tensors] = ()) -> Sample:
        """Seeded inputs at one end of the profile. Where there are samples, their values are used again instead."""
        random, refusals = np.random.default_rng(which), list[str]()
        for bound in INTEGER_BOUNDS if any("int" in spec.dtype for spec in self.inputs) else INTEGER_BOUNDS[:1]:
            inputs = {}
            for spec in self.inputs:
                shape = profile.shapes[spec.name][which]
                if spec.name in profile.values:
                    values = np.reshape(profile.values[spec.name][which], shape)
                elif samples and not refusals:
                    values = np.resize(samples[0][spec.name], shape)
                elif spec.dtype.startswith("float"):
                    values = _photo(shape) if _is_image(shape) else np.asarray(random.random(shape, np.float32))
                else:
                    values = np.asarray(random.integers(0, 2 if spec.dtype == "bool" else bound, shape))
                inputs[spec.name] = values.astype(spec.dtype, order="C")
            try:
                return Sample(inputs, self.run(inputs))
            except CannotLoad:
                raise
            except BadInput as refusal:
                refusals.append(reason_of(refusal.__cause__ or refusal))
        shapes = ", ".join(f"{name} {limits[which]}" for name, limits in profile.shapes.items())
        remedy = "add a sample of just those shapes" if samples else "give real inputs with --inputs F.npz"
        raise BadInput(
            f"the model does not run on random inputs of shapes {shapes} ({refusals[-1]}); change --shape so that "
            f"the smallest shapes suit one another, and the usual and the largest too, or {remedy}"
        )


def _is_image(shape: list[int]) -> bool:
    return len(shape) == 4 and shape[1] in (1, 3) and min(shape[2:]) >= SMALLEST_IMAGE_SIDE


def _photo(shape: list[int]) -> Array:
    """A detector finds little in noise, and a check on that would show little."""
    photo = cv2.resize(views(colour=shape[1] == 3)[0], (shape[3], shape[2]))
    return np.broadcast_to(np.atleast_3d(photo).transpose(2, 0, 1) / np.float32(255), shape)


class CannotLoad(BadInput):
    pass


class _SessionWithFallback(Session):
    """ONNX Runtime lacks some reductions of fp16 and bool. ONNX's own slow evaluator stands in for those."""

    def __init__(self, model: onnx.ModelProto) -> None:
        # Its threads race when a ScatterND repeats an index.
        super().__init__(model.SerializeToString(), threads=1)
        self._model = model

    def run(self, inputs: Tensors) -> Tensors:
        try:
            return super().run(inputs)
        except Exception as error:
            if "data type is not supported with Scatter" not in str(error):
                raise
        names = [output.name for output in self._model.graph.output]
        return dict(zip(names, ReferenceEvaluator(self._model).run(None, inputs), strict=True))


def open_session(model: onnx.ModelProto) -> Session:
    try:
        if any(node.op_type.startswith("Scatter") for node in all_nodes(model.graph)):
            return _SessionWithFallback(model)
        return Session(model.SerializeToString())
    except Exception as error:  # Its exceptions have no base class of their own.
        raise CannotLoad(
            f"ONNX Runtime, which every model is checked against, cannot load this one ({reason_of(error)}); "
            "mend the export, or upgrade onnxruntime"
        ) from error
