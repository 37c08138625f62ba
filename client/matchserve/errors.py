"""What the client raises. Every message gives the cause and the remedy."""


class MatchserveError(Exception):
    """The base of all the others, and what a failure inside the server raises."""


class InputError(MatchserveError, ValueError):
    """An image, features, a setting or a model name is at fault, so trying again will not help."""


class ServerUnavailable(MatchserveError, ConnectionError):
    """The server cannot be reached, stays busy, or refuses this caller."""


class DeadlineExceeded(MatchserveError, TimeoutError):
    """The server did not answer in time."""
