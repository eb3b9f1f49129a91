"""`regraft evaluate`"""

from typing import Annotated, Any

import typer

from regraft.cli.model_options import Model, Precision, SplitFrom, SplitName
from regraft.cli.results import print_result
from regraft.cli.shared import AsJson, Device, flags_from
from regraft.data.options import DataOptions


@flags_from(DataOptions)
def evaluate(
    model: Model,
    data: Annotated[str, typer.Argument(help="Labelled images, in any form that `train` takes.")],
    split: SplitName = None,
    split_from: SplitFrom = None,
    device: Device = None,
    precision: Precision = "fp32",
    as_json: AsJson = False,
    **data_options: Any,
) -> None:
    """Measure a model on labelled images."""
    from regraft.api.load import load

    classifier = load(model, device=device, precision=precision)
    evaluation = classifier.evaluate(data, split, split_from=split_from, **data_options)
    print_result(evaluation, as_json)
