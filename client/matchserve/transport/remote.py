"""A server's matching models. Each call takes the cheapest route to one that its repository and this machine offer."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from matchserve import images, versions
from matchserve.errors import InputError, MatchserveError, UnknownModel, require_one_build
from matchserve.images import ImageFile, ImageLike
from matchserve.results import Features
from matchserve.streaming.server_cache import NO_KEYPOINTS, ServerCache
from matchserve.tensors import feature_tensors, notes_of, origin_of
from matchserve.transport.connection import SUFFIXES, Connection, Signature, signature_of
from matchserve.transport.handoff import Handoff, Inputs
from matchserve.transport.protocol import Parameters, Tensors
from matchserve.transport.retries import Deadline

# What NAME~direct takes is remembered for this long. Where there is none, the default version may change at any time.
KNOWN_SECONDS, DEFAULT_SECONDS = 30, 0.5
# While servers restart, NAME~direct may be missed so many times in a row.
MASK_TRIES = 8
# gRPC does not say which server answered, but requests go round up to this many.
SERVERS_COMPARED = 16
RELOAD = "and restart it, or serve with --reload"


class Remote(Connection):
    """The `Transport` of a `Client`."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._handoff = Handoff(self)
        self._only_model: dict[str, str] = {}
        # Each signature is kept with the time at which it goes stale.
        self._direct_signatures: dict[str, tuple[Signature, float]] = {}
        # A model with several versions has a NAME~direct for each, and this leads to the default one's.
        self._default_directs: dict[str, str] = {}

    def close(self) -> None:
        super().close()
        self._handoff.close()

    def models(self, deadline: Deadline, role: str = "match") -> list[str]:
        """A version is listed only if the plain name is not served."""
        names = [name.removesuffix(SUFFIXES[role]) for name in self.models_with_role(role, deadline)]
        return [name for name in names if (plain := versions.split(name)[0]) == name or plain not in names]

    def describe(self, model: str | None, deadline: Deadline) -> Mapping[str, Any]:
        """Every build has NAME_cached, and unlike a config, its answer comes from today's code."""
        with self._choosing("cached", model, deadline) as model:
            described = notes_of(self.infer_described(model + SUFFIXES["cached"], NO_KEYPOINTS, deadline))
        if not described:
            raise MatchserveError(f"the server at {self.url} is from an earlier release of matchserve; upgrade it")
        # A stored config may have no input for a mask, whatever its extractor takes.
        described["takes_masks"] &= "mask" in self._direct_signature(model + SUFFIXES["direct"], deadline)
        return described

    def send_images(
        self, model: str | None, given: Mapping[str, ImageLike], settings: Parameters, deadline: Deadline
    ) -> tuple[str, Tensors]:
        role = "extract" if "image" in given else "match"
        files = {name: images.file_of(image, name) for name, image in given.items()}
        with self._choosing(role, model, deadline) as model:
            direct = {name.replace("image", "file"): file for name, file in files.items()}
            if answer := self._send_direct(model, direct, settings, deadline):
                return model, answer
            if any(name.startswith("mask") for name in given):
                return model, self._send_masked(model, direct, settings, deadline)
            inputs = {name: _as_string(file) for name, file in files.items()}
            return model, self.infer(model + SUFFIXES[role], inputs, settings, deadline)

    def _send_masked(self, model: str, inputs: Inputs, settings: Parameters, deadline: Deadline) -> Tensors:
        """No other part takes a mask. Asking for the description waits for a server that is away."""
        for _ in range(MASK_TRIES):
            if not (described := self.describe(model, deadline))["takes_masks"]:
                break
            self._direct_signatures.clear()
            if answer := self._send_direct(model, inputs, settings, deadline):
                return answer
        raise InputError(f"this build of {model} takes no mask; rebuild it with `{described['rebuild_command']}`")

    def send_features(
        self, model: str | None, features0: Features, features1: Features, settings: Parameters, deadline: Deadline
    ) -> tuple[str, Tensors]:
        inputs = feature_tensors(features0, 0) | feature_tensors(features1, 1)
        with self._choosing("features", model, deadline) as model:
            if answer := self._send_direct(model, inputs, settings, deadline):
                return model, answer
            public = model + SUFFIXES["features"]
            try:
                return model, self.infer(public, inputs, settings, deadline)
            except InputError as error:
                # Triton itself refuses descriptors of another width, in terms of its own shapes.
                if error.code == InputError.code and (wrong := _misfit(inputs, taken := self.inputs(public, deadline))):
                    raise InputError(
                        f"{wrong} has width {inputs[wrong].shape[1]}, and {model} takes descriptors of width "
                        f"{taken[wrong].shape[1]}; give features from the same kind of extractor"
                    ) from error
                raise

    def feature_cache(self, model: str | None, settings: Parameters, deadline: Callable[[], Deadline]) -> ServerCache:
        return ServerCache(
            lambda keys: self._send_keys(model, keys, settings, deadline()),
            lambda: self.max_batch_size(model, deadline()),
        )

    def copied(self, image: Any) -> Any:
        return images.copied(image)

    def _send_keys(
        self, model: str | None, inputs: Tensors, settings: Parameters, deadline: Deadline
    ) -> tuple[str, Tensors]:
        with self._choosing("cached", model, deadline) as model:
            return model, self.infer(model + SUFFIXES["cached"], inputs, settings, deadline)

    def identify(self, model: str | None, deadline: Deadline) -> tuple[str, str]:
        asked = range(1 if self.is_local else SERVERS_COMPARED)
        answers = [self._send_keys(model, NO_KEYPOINTS, {}, deadline) for _ in asked]
        name, fingerprints = answers[0][0], [origin_of(answer)["fingerprint"] for _, answer in answers]
        require_one_build(name, *fingerprints)
        return name, fingerprints[0]

    def max_batch_size(self, model: str | None, deadline: Deadline) -> int:
        with self._choosing("cached", model, deadline) as model:
            cached = model + SUFFIXES["cached"]
            return int(self.ask("ModelConfig", deadline, cached, name=cached).config.max_batch_size)

    def input_types(self, model: str, deadline: Deadline) -> dict[str, np.dtype[Any]]:
        """`model` is one that `matchserve convert` made."""
        try:
            return {name: tensor.dtype for name, tensor in self.inputs(model, deadline).items()}
        except UnknownModel as error:
            served = ", ".join(self.models_with_role("converted", deadline)) or "none"
            raise UnknownModel(
                f"the server at {self.url} has no model {model!r} (its converted ones are {served}); "
                f"add it with `matchserve convert` {RELOAD}"
            ) from error

    @contextlib.contextmanager
    def _choosing(self, role: str, model: str | None, deadline: Deadline) -> Iterator[str]:
        """Give the name to call. If the server turns out not to have it, the error lists those that it has."""
        if model is None or model.startswith(versions.MARK):
            model = self._only(role, deadline) + (model or "")
        try:
            yield model
        except UnknownModel as error:
            self._only_model.pop(role, None)
            self._require_loaded(role, model, deadline)
            name, version = versions.split(model)
            served = [one.removesuffix(SUFFIXES[role]) for one in self.models_with_role(role, deadline)]
            asked = f"version {version} of {name}" if version and name in served else f"model {model!r}"
            raise UnknownModel(
                f"the server at {self.url} has no {asked} (it has {', '.join(served) or 'none'}); "
                f"choose one that it has, or add this one with `matchserve build` {RELOAD}"
            ) from error

    def _only(self, role: str, deadline: Deadline) -> str:
        if (model := self._only_model.get(role)) is None:
            if not (names := self.models(deadline, role)):
                self._require_loaded(role, None, deadline)
            if len(names) != 1:
                remedy = "name the model to use" if names else f"add one with `matchserve build` {RELOAD}"
                raise UnknownModel(f"the server at {self.url} has {', '.join(names) or 'no models'}; {remedy}")
            model = self._only_model[role] = names[0]
        return model

    def _require_loaded(self, role: str, model: str | None, deadline: Deadline) -> None:
        """Under explicit model control, a model may be in the repository and not be served."""
        unloaded, suffix = self.unloaded_models(deadline), SUFFIXES[role]
        # Triton tells nothing of a model that is not loaded, so the names of its parts must show that it is ours.
        ours = [name.removesuffix(SUFFIXES["cached"]) for name in unloaded if name.endswith(SUFFIXES["cached"])]
        others = [] if model or ours else self.models(deadline, "cached")
        if parts := sorted({name + suffix for name in ([model] if model else ours + others)} & unloaded):
            raise UnknownModel(
                f"the server at {self.url} has not loaded {', '.join(parts)}; start it with --load-model={parts[0]} "
                "too, or load that through Triton's API"
            )

    def _send_direct(self, model: str, inputs: Inputs, settings: Parameters, deadline: Deadline) -> Tensors | None:
        """Return None unless NAME~direct takes these inputs. A repository from an earlier release has no such model."""
        direct = plain = model + SUFFIXES["direct"]
        taken = self._direct_signature(plain, deadline)
        if self._default_directs:
            direct = self._default_directs.get(plain, plain)
        if not inputs.keys() <= taken.keys() or _misfit(inputs, taken):
            return None
        try:
            if answer := self._handoff.infer(direct, inputs, settings, deadline):
                return answer
            # A build that matches in fp16 takes its descriptors so. One that overflows is refused as infinite.
            with np.errstate(over="ignore"):
                tensors = {
                    name: _as_string(value) if taken[name].dtype.hasobject else np.asarray(value, taken[name].dtype)
                    for name, value in inputs.items()
                }
            return self.infer(direct, tensors, settings, deadline)
        except UnknownModel:
            # Another of the servers, or a reloaded one, has another build.
            self._direct_signatures.pop(plain, None)
            return None

    def _direct_signature(self, direct: str, deadline: Deadline) -> Signature:
        signature, stale_at = self._direct_signatures.get(direct, ({}, 0))
        if time.monotonic() > stale_at:
            try:
                signature, seconds = self.inputs(direct, deadline), float(KNOWN_SECONDS)
                self._default_directs.pop(direct, None)
            except UnknownModel:
                signature, seconds = self._default_signature(direct, deadline), DEFAULT_SECONDS
            self._direct_signatures[direct] = signature, time.monotonic() + seconds
        return signature

    def _default_signature(self, direct: str, deadline: Deadline) -> Signature:
        """The ensemble under the plain name has the number of the default version."""
        if versions.MARK not in (model := direct.removesuffix(SUFFIXES["direct"])):
            with contextlib.suppress(UnknownModel):
                version = self.ask("ModelMetadata", deadline, name=model + SUFFIXES["features"]).versions[-1]
                # Only a model with versions has this. Asking as about no model tries no other name, and never waits.
                default = versions.pinned(model, version) + SUFFIXES["direct"]
                signature = signature_of(self.ask("ModelMetadata", deadline, name=default))
                self._default_directs[direct] = default
                return signature
        return {}


def _as_string(file: NDArray[Any] | ImageFile) -> NDArray[Any]:
    return np.array([[np.asarray(file).tobytes()]], object)


def _misfit(inputs: Inputs, taken: Signature) -> str | None:
    """The name of the descriptors, if any, whose width is not the model's."""
    names = (name for name in ("descriptors0", "descriptors1") if name in inputs)
    return next((name for name in names if np.shape(inputs[name])[1] != taken[name].shape[1]), None)
