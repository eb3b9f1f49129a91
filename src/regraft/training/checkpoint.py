"""Where training stood after its last whole epoch: one safetensors file, replaced atomically."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from regraft.errors import TrainingError
from regraft.files import atomic_file
from regraft.model.folder import CHECKPOINT
from regraft.training.job import Job, Row
from regraft.training.recipe import Recipe


@dataclass(kw_only=True)
class Standing:
    recipe: dict[str, Any]  # as the planner filled it in
    history: list[Row] = field(default_factory=list)
    lr_search: list[tuple[float, float]] = field(default_factory=list)
    peak_rate: float
    best_epoch: int | None = None
    best_score: tuple[float, float] | None = None
    misses: int = 0  # validations since the best
    finished: bool = False


def save_checkpoint(job: Job, standing: Standing, tensors: dict[str, Tensor]) -> None:
    if job.checkpoints is None or not job.cluster.leads:
        return
    text = msgspec.json.encode(standing)
    metadata = {"standing": text.decode(), "sha256": _digest(text, tensors)}
    try:
        with atomic_file(job.checkpoints / CHECKPOINT) as scratch:
            # `save_file` has a temporary file of its own, which a kill would leave behind for good.
            scratch.write_bytes(safetensors.torch.save(tensors, metadata))
    except OSError as cause:
        raise TrainingError(
            f"{job.checkpoints}: cannot write a checkpoint ({cause.strerror}). "
            "Free some space, then run the same command with --resume."
        ) from cause


def load_checkpoint(job: Job) -> tuple[Standing, dict[str, Tensor]] | None:
    """The leader reads it, since other machines may not share its disk."""
    return job.cluster.agree(_read(job.checkpoints) if job.cluster.leads else None)


def interrupted_recipe(job: Job) -> Recipe | None:
    """The plan of the run being resumed, which a clock may have shaped."""
    found = _read(job.checkpoints) if job.cluster.leads else None
    return job.cluster.agree(found and Recipe(**found[0].recipe))


def _read(folder: Path | None) -> tuple[Standing, dict[str, Tensor]] | None:
    if folder is None or not (path := folder / CHECKPOINT).exists():
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        text = metadata.get("standing", "").encode()
        if metadata.get("sha256") != _digest(text, tensors):
            raise ValueError("its checksum is wrong")
        return msgspec.json.decode(text, type=Standing), tensors
    except (safetensors.SafetensorError, ValueError) as cause:
        raise TrainingError(
            f"{path}: the checkpoint is damaged ({cause}). Start again with --overwrite and without --resume."
        ) from cause


def _digest(text: bytes, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(text)
    for name in sorted(tensors):
        digest.update(f"{name} {tensors[name].dtype} {list(tensors[name].shape)}".encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
