"""The processes of one job under torchrun, or just this one. Alone, it does not import torch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from regraft.errors import TrainingError

Item = TypeVar("Item")

# Others wait this long while one process reads its images or writes the model.
_PATIENCE = timedelta(hours=2)
_LOST_PEER = ("connection closed", "connection reset", "broken pipe", "nccl", "gloo")


@dataclass(frozen=True)
class Cluster:
    rank: int = 0
    size: int = 1
    local_rank: int = 0

    @classmethod
    def from_environment(cls) -> "Cluster":
        if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        return cls(*(int(os.environ.get(name, 0)) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))

    @property
    def leads(self) -> bool:
        """Only the leader speaks and writes."""
        return self.rank == 0

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        """This process's part. The parts, in the order of `gather`, hold each item exactly once."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def gather(self, value: Item) -> list[Item]:
        """Every process's value, in every process."""
        if self.size == 1:
            return [value]
        from torch import distributed

        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values

    def agree(self, value: Item) -> Item:
        """The leader's value: for choices that rest on a clock or on rounding, which differ between machines."""
        return self.gather(value if self.leads else None)[0]  # type: ignore[return-value]

    @contextmanager
    def joined(self, *, cuda: bool) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        import torch
        from torch import distributed

        if cuda:
            torch.cuda.set_device(self.local_rank)
        ours = not distributed.is_initialized()
        if ours:
            distributed.init_process_group(
                "nccl" if cuda and distributed.is_nccl_available() else "gloo", timeout=_PATIENCE
            )
        try:
            yield
        except RuntimeError as cause:
            if not any(sign in str(cause).lower() for sign in _LOST_PEER):
                raise
            raise TrainingError(
                "Another process of this job has ended. Run the same command with --resume to go on from the "
                "last finished epoch."
            ) from cause
        finally:
            if ours:
                distributed.destroy_process_group()
