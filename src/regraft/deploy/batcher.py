"""Gathers concurrent requests into batches, without ever waiting for one to fill."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


class Batcher(Generic[Job, Result]):
    """Runs `work` in one thread, each time on whatever arrived while it was busy."""

    def __init__(self, work: Callable[[Sequence[Job]], Sequence[Result]], most: int) -> None:
        self._work = work
        self._most = most
        self._waiting: list[tuple[Job, asyncio.Future[Result]]] = []
        self._thread = ThreadPoolExecutor(1)
        self._draining: asyncio.Task[None] | None = None

    async def submit(self, job: Job) -> Result:
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((job, result))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await result

    async def _drain(self) -> None:
        count = len(self._waiting)
        while self._waiting:
            # Clients that ask again once answered would settle into batches of one and of all the rest, and a
            # batch of one wastes cores. Growing only half way evens the two out.
            count = min(self._most, len(self._waiting), (count + len(self._waiting) + 1) // 2)
            batch, self._waiting = self._waiting[:count], self._waiting[count:]
            await self._run(batch)

    async def _run(self, batch: list[tuple[Job, asyncio.Future[Result]]]) -> None:
        try:
            values = await asyncio.wrap_future(self._thread.submit(self._work, [job for job, _ in batch]))
        except Exception as error:
            if len(batch) > 1:  # alone, only the job at fault fails
                for entry in batch:
                    await self._run([entry])
            elif not batch[0][1].cancelled():
                batch[0][1].set_exception(error)
            return
        for (_, result), value in zip(batch, values, strict=True):
            if not result.cancelled():
                result.set_result(value)
