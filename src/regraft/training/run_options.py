"""The settings of one run that leave its recipe as it is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


def _switch(text: str) -> Any:
    return field(default=False, metadata={"help": text})


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    split_from: str | Path | None = field(
        default=None, metadata={"help": "Reuse a run's split.csv.", "flag_type": str}
    )
    corrections: str | Path | None = field(
        default=None, metadata={"help": "Apply the corrections.csv saved from a report.", "flag_type": str}
    )
    device: str | None = field(
        default=None, metadata={"help": "cpu, cuda, cuda:1 or mps. By default, the fastest."}
    )
    overwrite: bool = _switch("Replace the folders of an earlier run.")
    resume: bool = _switch("Go on from the last finished epoch of an interrupted run.")
    sanity_check: bool = _switch("Run one batch through everything, and save nothing.")
    tensorboard: bool = _switch("Log each epoch for TensorBoard in the run folder.")
