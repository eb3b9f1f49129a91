"""Opening a job: its device, its processes and its random state, all put back as they were at the end."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from regraft.errors import TrainingError, import_extra
from regraft.model.hardware import find_hardware
from regraft.training.cluster import Cluster
from regraft.training.job import Job, Row
from regraft.training.recipe import Recipe


@contextmanager
def open_job(
    recipe: Recipe,
    device: str | None,
    *,
    cluster: Cluster,
    callback: Callable[[Row], None] | None = None,
    tensorboard: Path | None = None,
    **parts: Any,
) -> Iterator[Job]:
    """`parts` are the other fields of `Job`."""
    hardware = find_hardware(device, recipe.precision)
    cuda = hardware.device.type == "cuda"
    if cuda and cluster.size > 1:
        hardware = find_hardware(f"cuda:{cluster.local_rank}", recipe.precision)
    with ExitStack() as stack:
        stack.enter_context(cluster.joined(cuda=cuda))
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count()) if cuda else []))
        stack.enter_context(torch.enable_grad())
        torch.manual_seed(recipe.seed or 0)
        callbacks = [callback] if callback and cluster.leads else []
        if tensorboard and cluster.leads:
            callbacks.append(stack.enter_context(_tensorboard(tensorboard)))
        job = Job(hardware=hardware, cluster=cluster, callbacks=callbacks, **parts)
        if cuda:
            stack.enter_context(_gpu_memory(job))
        try:
            yield job
        except torch.OutOfMemoryError as cause:
            raise TrainingError(
                f"{hardware}: out of memory. Lower --batch-size or --size, or free the device; no model was changed."
            ) from cause


@contextmanager
def _gpu_memory(job: Job) -> Iterator[None]:
    with torch.cuda.device(job.hardware.device):
        torch.cuda.reset_peak_memory_stats()
        try:
            yield
            job.progress.note(f"Peak GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB.")
        finally:
            gc.collect()
            torch.cuda.empty_cache()


@contextmanager
def _tensorboard(folder: Path) -> Iterator[Callable[[Row], None]]:
    import_extra("tensorboard", "tensorboard")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder)) as writer:

        def log(row: Row) -> None:
            for name, value in row.items():
                if name != "epoch" and value is not None:
                    writer.add_scalar(name, value, row["epoch"])
            writer.flush()

        yield log
