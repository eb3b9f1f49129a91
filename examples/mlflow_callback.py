"""Log a training run to MLflow, which keeps it in the current folder unless MLFLOW_TRACKING_URI is set.

pip install mlflow
python examples/mlflow_callback.py photos/ model
mlflow ui
"""

import sys
from typing import Any

import mlflow

import regraft


def log_epoch(row: dict[str, Any]) -> None:
    """`row` is a line of history.csv. Its val_ figures are None in an epoch without validation."""
    figures = {name: value for name, value in row.items() if name != "epoch" and value is not None}
    mlflow.log_metrics(figures, step=row["epoch"])


def main(data: str, out: str) -> None:
    with mlflow.start_run():
        # Asking for epochs asks for fine-tuning; a frozen backbone has none to log.
        model = regraft.train(data, out, epochs=3, callback=log_epoch)
        mlflow.log_params(model.manifest.recipe)
        mlflow.log_metrics(
            {f"final_{split}_accuracy": found["accuracy"] for split, found in model.metrics.items()}
        )
        # The run folder shows your images, so it stays here.
        mlflow.log_artifacts(out, "model")


if __name__ == "__main__":
    main(*sys.argv[1:])
