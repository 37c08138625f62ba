"""Triton's command line, from where it listens, what callers may do, and the options that the user passes on."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from matchserve_server.launch.endpoints import Endpoints

# Triton admits to a restricted API whoever sends its header, and `ps` shows that header to everyone. No request can
# carry this one: HTTP ends a name at the colon, and gRPC resets a stream that has such a name.
UNSENDABLE_HEADER = "Closed:by-matchserve=1"
RESTRICTING = {"grpc": "--grpc-restricted-protocol", "http": "--http-restricted-api"}
SHARED_MEMORY, DIAGNOSTICS = "shared-memory", ("logging", "trace")
# With those above, these are all of Triton's APIs but health.
MODELS = ("inference", "metadata", "model-config", "model-repository", "statistics")
CONFIGS, STATUS_HEADER = "model-config", "matchserve-status"

# This finds an option whose value is or ends in a path, in either of the two spellings that Triton takes.
WITH_A_PATH = re.compile(
    r"(--(?:[\w-]+-(?:file|directory|cert|key)|model-repository|model-store)=|--trace-config=triton,file=)(.+)", re.S
)


def triton_options(
    endpoints: Endpoints, given: Sequence[str], *, shared_memory: bool, status_key: str = ""
) -> list[str]:
    """The options that we add to those `given`. An API that the user restricts keeps the user's key.

    Where HTTP would refuse to show configs, it shows them to a caller with `status_key`.
    """
    # Else gRPC hangs up on a caller that pings more than once in five minutes, as ours do to notice a lost server.
    options = [*endpoints.options(), "--grpc-http2-max-ping-strikes=0"]
    for service, option in RESTRICTING.items():
        closed = [*DIAGNOSTICS, *([] if shared_memory else [SHARED_MEMORY])]
        if service == "http" and endpoints.tls and endpoints.tls.client_ca:
            # HTTP cannot ask for a certificate. It stays open for health probes.
            closed = [*DIAGNOSTICS, SHARED_MEMORY, *MODELS]
        theirs = {api for group in values_of(option, given) for api in group.partition(":")[0].split(",")}
        if status_key and CONFIGS in closed and CONFIGS not in theirs:
            closed.remove(CONFIGS)
            options.append(f"{option}={CONFIGS}:{STATUS_HEADER}={status_key}")
        if ours := [api for api in closed if api not in theirs]:
            options.append(f"{option}={','.join(ours)}:{UNSENDABLE_HEADER}")
    return options


def values_of(option: str, given: Sequence[str]) -> list[str]:
    return [word.partition("=")[2] for word in _joined(given) if word.startswith(f"{option}=")]


def with_absolute_paths(given: Sequence[str]) -> list[str]:
    """Triton runs in a scratch folder, where a relative path would lose the user's log or trace."""
    return [
        f"{found[1]}{Path(found[2]).absolute()}" if (found := WITH_A_PATH.fullmatch(word)) else word
        for word in _joined(given)
    ]


def _joined(given: Sequence[str]) -> Iterator[str]:
    """`--name value` as `--name=value`. Triton takes no argument that is not an option's."""
    words = list(given)
    while words:
        word = words.pop(0)
        if word.startswith("--") and "=" not in word and words and not words[0].startswith("--"):
            word += f"={words.pop(0)}"
        yield word
