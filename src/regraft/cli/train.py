"""`regraft train`"""

import os
import sys
import time
from typing import Annotated, Any

import typer

from regraft.cli.launch import launch
from regraft.cli.shared import STARTED, AsJson, flags_from, print_json
from regraft.data.options import DataOptions
from regraft.training.cluster import Cluster
from regraft.training.recipe import Recipe, named_recipes
from regraft.training.run_options import RunOptions


@flags_from(RunOptions, Recipe, DataOptions)
def train(
    data: Annotated[str, typer.Argument(help="A folder, an archive, a table, or torchvision:NAME.")],
    out: Annotated[
        str, typer.Option("--out", "-o", help="The model's folder; OUT-run gets the report.")
    ] = "model",
    recipe: Annotated[
        str | None, typer.Option(help=f"A TOML file, or: {', '.join(named_recipes())}.")
    ] = None,
    devices: Annotated[int, typer.Option(min=1, help="Train in this many processes, one for each GPU.")] = 1,
    as_json: AsJson = False,
    **settings: Any,
) -> None:
    """Train a classifier on labelled images, and write it with a report."""
    try:
        if devices > 1 and "RANK" not in os.environ:
            raise typer.Exit(launch(devices))
        from regraft.api.train import train as run_training

        model = run_training(data, out, recipe=recipe, started=STARTED, **settings)
    except KeyboardInterrupt:
        if Cluster.from_environment().leads:
            print("Interrupted. To go on, run the same command with --resume.", file=sys.stderr)
        raise
    if as_json and Cluster.from_environment().leads:
        print_json(
            {
                "classes": model.classes,
                "seconds": time.monotonic() - STARTED,
                "metrics": model.metrics,
                "decisions": model.manifest.decisions,
                "recipe": model.manifest.recipe,
            }
        )
