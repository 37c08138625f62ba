"""GPU memory as the driver counts it, with contexts and compiled kernels."""


def used_gigabytes() -> float:
    """By every process on every GPU, so only a difference means anything."""
    import pynvml

    pynvml.nvmlInit()
    handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(handle).used for handle in handles) / 1e9
