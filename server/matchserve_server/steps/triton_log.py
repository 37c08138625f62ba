"""Sends what a model logs to Triton's log, which gives it the time and the level, and obeys Triton's options."""

import logging

import triton_python_backend_utils as backend


class _TritonHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log = backend.Logger
        by_level = {logging.INFO: log.log_info, logging.WARNING: log.log_warn}
        # The backend refuses a lone surrogate, which a path may hold.
        by_level.get(record.levelno, log.log_error)(self.format(record).encode(errors="backslashreplace").decode())


def log_through_triton(model: str) -> None:
    prefix = model.replace("%", "%%")
    logging.basicConfig(level=logging.INFO, format=f"{prefix}: %(message)s", handlers=[_TritonHandler()])
