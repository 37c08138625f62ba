"""What the client raises. The message gives the cause and the remedy for a person, and `code` is for a program."""

from collections.abc import Sequence


class MatchserveError(Exception):
    """The base of all the others. `code` stays the same between releases, whereas the message may be reworded."""

    code = "failed"


class InputError(MatchserveError, ValueError):
    """An image, features, a setting or a model name is at fault, so trying again will not help."""

    code = "bad_input"


class BadImage(InputError):
    """`image` is the path or the argument at fault, and `problem` is the rest of the message."""

    code = "bad_image"

    def __init__(self, image: str, problem: str) -> None:
        super().__init__(image, problem)
        self.image, self.problem = image, problem

    def __str__(self) -> str:
        return f"{self.image} {self.problem}"


class UnknownModel(InputError):
    """The server has no model of that name for this call."""

    code = "unknown_model"


class NotCached(MatchserveError):
    """The server has dropped the features that these `entries` of `keys` name. The client sends them again."""

    code = "not_cached"

    def __init__(self, message: str, entries: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.entries = entries


class BuildChanged(MatchserveError):
    """Results that were to be combined came from different builds of a model."""

    code = "build_changed"


class ServerUnavailable(MatchserveError, ConnectionError):
    """The server cannot be reached, stays busy, or refuses this caller."""

    code = "unreachable"


class ServerBusy(ServerUnavailable):
    """The server's queue was full until the timeout."""

    code = "busy"


class CallerRefused(ServerUnavailable):
    """The server, or a gateway before it, wants a header that this caller lacks."""

    code = "refused"


class DeadlineExceeded(MatchserveError, TimeoutError):
    """The server did not answer in time."""

    code = "deadline_exceeded"


def require_one_build(model: str, *fingerprints: str | None) -> None:
    """Raise unless the results that are about to be combined share one fingerprint."""
    if len(set(fingerprints)) > 1:
        raise BuildChanged(
            f"{model} was rebuilt or upgraded during this run, or differs between the servers; "
            "run this again once they all have the same build and release"
        )
