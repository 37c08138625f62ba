"""What a failed call means. Triton and gRPC give one status to many causes, so their words are read here alone."""

import json
import re
from enum import Enum, auto

from matchserve import errors
from matchserve.transport.addresses import DEFAULT_PORT


class Cause(Enum):
    BUSY = auto()
    # The connection, or the model's process, ended during the request.
    LOST = auto()
    UNLOADED = auto()
    UNKNOWN_MODEL = auto()
    REFUSED = auto()
    STOPPING = auto()


TRITON_PREFIXES = re.compile(r"^(in ensemble '[^']*', |\[request id: [^\]]*\] )+")
# The first of these that matches the start of a message gives its cause.
CAUSES_BY_WORDS = {
    Cause.UNLOADED: "Request for unknown model.*(has no available versions|is not at ready state)",
    # A model that takes other inputs is not the one that was meant. It may be a part of a built model.
    Cause.UNKNOWN_MODEL: r"Request for unknown model|expected \d+ inputs but got|unexpected inference input"
    "|.* data-type is",
    Cause.BUSY: ".*(Exceeds maximum queue size|Request timeout expired)",
    Cause.REFUSED: "This protocol is restricted",
    Cause.STOPPING: "Server (is stopping|exiting|not ready)",
    Cause.LOST: "(?!failed to connect).*(Socket closed|Connection reset|Broken pipe|Stream removed|RST_STREAM|recvmsg"
    "|sendmsg|ping timeout|Stub process .* not healthy)",
}
CAUSES_BY_CODE = {errors.ServerBusy.code: Cause.BUSY, "stopping": Cause.STOPPING}
CAUSES_BY_STATUS = {"CANCELLED": Cause.LOST, "UNAUTHENTICATED": Cause.REFUSED, "PERMISSION_DENIED": Cause.REFUSED}
TLS_REMEDIES = {
    "CERTIFICATE_VERIFY_FAILED": "give its authority's certificate with --tls-ca or Tls(ca=...), or renew its own",
    "Hostname Verification|not in peer certificate": (
        "give the name on its certificate with --tls-server-name or Tls(server_name=...)"
    ),
    "WRONG_VERSION_NUMBER": "it has no TLS, so leave that out, or serve with --tls-cert and --tls-key",
}


class FailedCall:
    """`status` is the name of the gRPC status, and `message` is what came with it."""

    def __init__(self, status: str, message: str) -> None:
        self.status, self.words = status, TRITON_PREFIXES.sub("", message)
        # The last line of a message from one of our models is JSON, with the code and what belongs to it.
        words, _, last_line = self.words.rpartition("\n")
        try:
            self.details = json.loads(last_line)["matchserve"]
            self.words = words
        except (ValueError, TypeError, KeyError):
            self.details = {}
        causes = (cause for cause, sign in CAUSES_BY_WORDS.items() if re.match(sign, self.words))
        self.cause = (
            CAUSES_BY_CODE.get(self.details.get("code")) if self.details else next(causes, CAUSES_BY_STATUS.get(status))
        )

    def as_error(self, url: str, seconds: float, *, tls: bool, has_answered: bool) -> errors.MatchserveError:
        server, words, code = f"the server at {url}", self.words, self.details.get("code")
        if code == errors.BadImage.code:
            return errors.BadImage(image := self.details["image"], words.removeprefix(f"{image} "))
        if code == errors.NotCached.code:
            return errors.NotCached(words, self.details["entries"])
        if self.cause in (Cause.UNKNOWN_MODEL, Cause.UNLOADED):
            return errors.UnknownModel(words)
        if self.status == "INVALID_ARGUMENT":
            return errors.InputError(words)
        if self.status == "DEADLINE_EXCEEDED":
            return errors.DeadlineExceeded(
                f"{server} did not answer within {seconds:g} s; allow a longer timeout, or send smaller images"
            )
        if self.cause is Cause.BUSY:
            return errors.ServerBusy(
                f"{server} was busy for {seconds:g} s ({words}); "
                "allow a longer timeout, send fewer requests at once, or add a server"
            )
        if self.cause is Cause.REFUSED:
            return errors.CallerRefused(
                f"{server} refused this caller ({words}); give the header that it expects, with --header or headers="
            )
        if self.status in ("UNAVAILABLE", "UNIMPLEMENTED", "CANCELLED"):
            remedy = self._how_to_connect(tls, has_answered)
            return errors.ServerUnavailable(f"cannot reach a Triton server at {url} ({words}); {remedy}")
        return errors.MatchserveError(f"{server} failed: {words}")

    def _how_to_connect(self, tls: bool, has_answered: bool) -> str:
        for sign, remedy in TLS_REMEDIES.items():
            if re.search(sign, self.words):
                return remedy
        start = f"start one with `matchserve serve`, and give its gRPC port ({DEFAULT_PORT} by default)"
        if has_answered or re.search("Connection refused|resol", self.words):
            return start
        if tls:
            return f"{start}. If it runs, check that it uses TLS, and whether it wants a certificate of yours"
        return f"{start}. If it uses TLS, add --tls or tls=True"
