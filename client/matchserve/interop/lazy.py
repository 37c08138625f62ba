"""A mapping whose values are too large to hold at once."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from matchserve.results import Features


class LazyFeatures(Mapping[str, Features]):
    """Features by the photo's name, each read from its file when it is asked for."""

    def __init__(self, names: Iterable[str], read: Callable[[str], Features]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> Features:
        if name not in self._names:
            raise KeyError(name)
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
