"""The client installs without the server's packages, so it has its own copy of what both must agree on."""

import subprocess
import sys

import pytest

from matchserve import errors, images, ordered, results, versions
from matchserve.photo_sets import run
from matchserve.streaming import server_cache
from matchserve.transport import addresses, connection, handoff, remote
from matchserve_runtime import errors as runtime_errors
from matchserve_runtime import settings, slots
from matchserve_runtime.imaging import views
from matchserve_runtime.store import repository
from matchserve_server.launch.endpoints import Endpoints
from matchserve_server.steps import base, pair_requests
from matchserve_server.steps import handoff as server_handoff

COPIES = {
    "byte limit": (images.MAX_IMAGE_BYTES, settings.MAX_IMAGE_BYTES),
    "default long side": (results.DEFAULT_LONG_SIDE, views.DEFAULT_LONG_SIDE),
    "port": (addresses.DEFAULT_PORT, Endpoints().grpc_port),
    "suffixes": (remote.SUFFIXES, {role: repository.Role(role).model_name("") for role in remote.SUFFIXES}),
    "version mark": (versions.MARK, repository.VERSION_MARK),
    "role parameter": (connection.ROLE_PARAMETER, repository.ROLE_PARAMETER),
    "request mark": (connection.CLIENT_MARK, base.CLIENT_MARK),
    "describe mark": (connection.DESCRIBE_MARK, base.DESCRIBE_MARK),
    "packed mark": (server_cache.PACKED_MARK, pair_requests.PACKED_MARK),
    "packed header": (server_cache.PACKED_HEADER.format, pair_requests.PACKED_HEADER.format),
    "handoff tensors": ((handoff.INPUT, handoff.OUTPUT), (server_handoff.INPUT, server_handoff.OUTPUT)),
    "handoff table": (handoff.TABLE_LENGTH.format, server_handoff.TABLE_LENGTH.format),
    "handoff token": (handoff.TOKEN_LENGTH, server_handoff.TOKEN_LENGTH),
    "handoff address": (handoff.ADDRESS.pattern, f"{server_handoff.SOCKET_PREFIX}[0-9a-f]{{{handoff.TOKEN_LENGTH}}}"),
    "failure code": (errors.MatchserveError.code, runtime_errors.Failure.code),
    "bad input code": (errors.InputError.code, runtime_errors.BadInput.code),
    "bad image code": (errors.BadImage.code, runtime_errors.BadImage.code),
    "cache miss code": (errors.NotCached.code, pair_requests.NotCached.code),
}


@pytest.mark.parametrize(("clients", "servers"), COPIES.values(), ids=COPIES)
def test_the_two_copies_agree(clients, servers):
    assert clients == servers


def test_what_the_client_sends_at_once_fits_the_default_caches():
    assert max(server_cache.MOST_REQUEST_BYTES, run.CPU_BLOCK_BYTES) <= slots.CPU_MEGABYTES * 10**6
    assert max(ordered.NEW_BYTES_AT_ONCE, run.GPU_BLOCK_BYTES) <= slots.GPU_MEGABYTES * 10**6


def test_importing_the_client_imports_neither_grpc_nor_another_package_of_ours():
    unwanted = "matchserve_", "grpc", "triton", "cv2", "matplotlib"
    script = f"import sys, matchserve; print([name for name in sys.modules if name.startswith({unwanted})])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
