"""A TensorRT plan, loaded on a GPU."""

from typing import Any

from matchserve_runtime.engines import compiled, tensorrt_library
from matchserve_runtime.engines.gpu import cuda_version, gpu_name
from matchserve_runtime.errors import Failure
from matchserve_runtime.files import digest
from matchserve_runtime.store.conversion import Conversion
from matchserve_runtime.store.manifest import TENSORRT_RTX, StoredModel


class Plan:
    def __init__(self, built: StoredModel, file: str, content: bytes, device: int) -> None:
        self.library = tensorrt_library.load(built.engine)
        self._file, self._remedy = file, f"rebuild it on this machine with `{built.rebuild_command}`"
        self._runtime = self.library.api.Runtime(self.library.logger)
        if isinstance(built, Conversion) and built.embeds_plugins:
            self._runtime.engine_host_code_allowed = True
        self.engine = self._runtime.deserialize_cuda_engine(content)
        if self.engine is None:
            raise self.failure("load")

        self._context_options = self.library.api.ExecutionContextAllocationStrategy.USER_MANAGED
        self._kernels = None
        if built.engine == TENSORRT_RTX:
            key = f"{digest(content)} {gpu_name(device)} {cuda_version()}"
            self._kernels = _KernelCache(self.library.api, self.engine, self._context_options, key)
            self._context_options = self._kernels.config

    def new_context(self) -> Any:
        """The caller gives it its scratch memory."""
        context = self.engine.create_execution_context(self._context_options)
        if context is None:
            raise self.failure("set up")
        return context

    def save_kernels(self) -> None:
        if self._kernels:
            self._kernels.save()

    def failure(self, verb: str) -> Failure:
        return self.library.failure(f"{verb} {self._file}", self._remedy)


class _KernelCache:
    """TensorRT for RTX compiles a plan's kernels where it runs. They are kept on disk for the next start."""

    def __init__(self, api: Any, engine: Any, allocation: Any, key: str) -> None:
        self._key = digest(key.encode())
        self.config = engine.create_runtime_config()
        self.config.set_execution_context_allocation_strategy(allocation)
        # Specialising gains a few percent, but in the background it would miss the recordings.
        self.config.dynamic_shapes_kernel_specialization_strategy = api.DynamicShapesKernelSpecializationStrategy.NONE
        self._cache = self.config.create_runtime_cache()
        if (stored := compiled.read(self._key)) and not self._cache.deserialize(stored):
            self._cache.reset()
        self._saved = digest(stored or b"")
        self.config.set_runtime_cache(self._cache)

    def save(self) -> None:
        if (current := digest(content := bytes(self._cache.serialize()))) != self._saved:
            compiled.write(self._key, content)
            self._saved = current
