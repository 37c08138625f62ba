"""Memory for the length of a batch. It costs a request no allocation, and does not grow."""

from collections.abc import Callable
from typing import Protocol

ALIGNMENT = 256


class Memory(Protocol):
    address: int
    size: int


class Loan:
    """It ends when it is dropped, so hold it until the GPU has finished with it."""

    def __init__(self, memory: Memory, offset: int = 0, arena: "Arena | None" = None) -> None:
        self.address = memory.address + offset
        self.memory, self.offset, self._arena = memory, offset, arena

    def __del__(self) -> None:
        if self._arena:
            self._arena.loans -= 1


class Arena:
    def __init__(self, allocate: Callable[[int], Memory], size: int) -> None:
        self._allocate, self._memory = allocate, allocate(size)
        self.loans = self._used = 0

    def lend(self, size: int) -> Loan:
        """What does not fit is allocated for itself."""
        start = self._used if self.loans else 0
        if start + size > self._memory.size:
            return Loan(self._allocate(size))
        self._used, self.loans = start + size + -size % ALIGNMENT, self.loans + 1
        return Loan(self._memory, start, self)
