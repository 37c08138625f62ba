"""The client for asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from matchserve.client import Client
from matchserve.results import Matches

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

CALLS_AT_ONCE = 64


def _awaitable(
    method: Callable[Concatenate[Client, Arguments], Result],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    @wraps(method, assigned=("__name__", "__doc__"))
    async def call(self: "AsyncClient", /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        return await asyncio.wrap_future(self._threads.submit(partial(method, self._client, *arguments, **options)))

    return call


def _iterable(
    method: Callable[Concatenate[Client, Arguments], Generator[Matches, None, None]],
) -> Callable[Concatenate["AsyncClient", Arguments], AsyncGenerator[Matches, None]]:
    @wraps(method, assigned=("__name__", "__doc__"))
    async def iterate(
        self: "AsyncClient", /, *arguments: Arguments.args, **options: Arguments.kwargs
    ) -> AsyncGenerator[Matches, None]:
        results = method(self._client, *arguments, **options)
        # There is one thread, so that closing waits for a step that a cancelled task left running.
        thread = ThreadPoolExecutor(1)
        try:
            while (matches := await asyncio.wrap_future(thread.submit(lambda: next(results, None)))) is not None:
                yield matches
        finally:
            thread.submit(results.close)
            thread.shutdown(wait=False)

    return iterate


class AsyncClient:
    """A `Client` whose methods are awaited. It and they take the same arguments, with the same results and errors.

    Reading and encoding images would block the event loop as a request does, so each call runs in a thread. Up to 64
    run at once. Any more wait their turn, and their timeouts start when it comes.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._client = Client(*arguments, **options)
        self._threads = ThreadPoolExecutor(CALLS_AT_ONCE, thread_name_prefix="matchserve")

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End the connection, and any calls that are waiting for it."""
        await asyncio.to_thread(self._client.close)

    models = _awaitable(Client.models)
    describe = _awaitable(Client.describe)
    identify = _awaitable(Client.identify)
    max_batch_size = _awaitable(Client.max_batch_size)
    match = _awaitable(Client.match)
    extract = _awaitable(Client.extract)
    match_features = _awaitable(Client.match_features)
    infer = _awaitable(Client.infer)
    match_many = _iterable(Client.match_many)
