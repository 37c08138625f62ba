"""Corresponding points between photos, in this process or from a matchserve server."""

from matchserve.async_client import AsyncClient
from matchserve.client import Client
from matchserve.errors import DeadlineExceeded, InputError, MatchserveError, ServerUnavailable
from matchserve.geometry import Geometry
from matchserve.local import LocalMatcher, load
from matchserve.model_info import ModelInfo
from matchserve.plot import plot_matches
from matchserve.results import Features, Matches, View
from matchserve.transport.security import Tls

__all__ = [
    "AsyncClient",
    "Client",
    "DeadlineExceeded",
    "Features",
    "Geometry",
    "InputError",
    "LocalMatcher",
    "Matches",
    "MatchserveError",
    "ModelInfo",
    "ServerUnavailable",
    "Tls",
    "View",
    "load",
    "plot_matches",
]
