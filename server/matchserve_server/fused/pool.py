"""Memory that is lent again and again, so that a request costs no allocation."""

from collections import defaultdict
from collections.abc import Callable
from typing import Generic, TypeVar

Memory = TypeVar("Memory")


class Loan(Generic[Memory]):
    """It goes back when it is dropped, so hold it until the GPU has finished with it."""

    def __init__(self, memory: Memory, shelf: list[Memory]) -> None:
        self.memory, self._shelf = memory, shelf

    def __del__(self) -> None:
        self._shelf.append(self.memory)


class Pool(Generic[Memory]):
    def __init__(self, allocate: Callable[[int], Memory], smallest: int) -> None:
        self._allocate, self._smallest = allocate, smallest
        self._shelves: dict[int, list[Memory]] = defaultdict(list)

    def lend(self, size: int) -> Loan[Memory]:
        size = 1 << (max(size, self._smallest) - 1).bit_length()
        shelf = self._shelves[size]
        return Loan(shelf.pop() if shelf else self._allocate(size), shelf)
