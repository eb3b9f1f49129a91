"""`regraft.train`: from labelled images to a classifier and its two folders."""

import shlex
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from regraft.api.classifier import Classifier
from regraft.api.outputs import Outputs
from regraft.data.cache import Cache
from regraft.data.options import DataOptions
from regraft.data.scan import describe, scan
from regraft.data.sheets import split_from as reuse_split
from regraft.data.table import ImageTable
from regraft.data.unreadable import list_skipped
from regraft.errors import SettingsError
from regraft.progress import SILENT, Progress
from regraft.report.verdict import verdict
from regraft.report.wording import duration
from regraft.terminal import TerminalProgress
from regraft.training import defaults
from regraft.training.bank import ImageBank
from regraft.training.cluster import Cluster
from regraft.training.intake import Images, check_trainable, divided, surveyed
from regraft.training.recipe import Recipe, flag, make_recipe
from regraft.training.run_options import RunOptions

if TYPE_CHECKING:
    from torch import nn


def train(
    data: object,
    out: str | Path | None = None,
    *,
    recipe: Recipe | str | Path | None = None,
    module: "nn.Module | None" = None,
    transform: Callable[[Any], Any] | None = None,
    metrics: Mapping[str, Callable[[Any, Any], float]] | None = None,
    callback: Callable[[dict[str, Any]], None] | None = None,
    progress: Progress | None = None,
    started: float | None = None,
    **settings: Any,
) -> Classifier:
    """Train a classifier on a folder, an archive, a table, a DataFrame or a Dataset.

    Keywords mirror the flags of `regraft train`: the fields of `Recipe`, `DataOptions` and `RunOptions`.
    `module`, `transform`, `metrics` and a callable `loss` are your own parts; `callback` is given each
    epoch's row of the history. Without `out`, nothing is written until `model.save`.
    `started` is the `time.monotonic()` from which the time limit counts; by default, now.
    """
    started = started or time.monotonic()
    loss = settings.pop("loss") if callable(settings.get("loss")) else None
    command = _command(data, out, recipe, settings)
    options, reading = RunOptions(**_take(RunOptions, settings)), DataOptions(**_take(DataOptions, settings))
    plan = defaults.with_route(make_recipe(recipe, settings), own_module=module is not None)
    cluster = Cluster.from_environment()
    progress = (progress or TerminalProgress()) if cluster.leads else SILENT
    outputs = Outputs.at(out) if out is not None and not options.sanity_check else None
    if out is None and (options.resume or options.tensorboard):
        raise SettingsError("resume= and tensorboard= use the run folder. Give out= too.")

    with ExitStack() as stack:
        if outputs and cluster.leads:
            stack.enter_context(outputs.claim(overwrite=options.overwrite, resume=options.resume))
        table, plan = _read(data, reading, options, plan, split_is_a_flag=bool(settings.get("split")))
        for line in describe(table):
            progress.note(line)
        if options.sanity_check:
            table, plan = _one_batch(table, plan)
        cache = Cache()
        bank = ImageBank(cache, defaults.expected_views(plan))
        bank.start_survey(cluster.share(table.samples))
        stack.callback(bank.stop)

        # These take two seconds, which the survey spends decoding.
        from regraft.api.results import finish
        from regraft.training.job import OwnParts
        from regraft.training.planner import Planner
        from regraft.training.setup import open_job

        job = stack.enter_context(
            open_job(
                plan,
                options.device,
                bank=bank,
                cache=cache,
                cluster=cluster,
                progress=progress,
                own=OwnParts(module=module, transform=transform, loss=loss, metrics=metrics or {}),
                callback=callback,
                tensorboard=outputs.run / "tensorboard" if outputs and options.tensorboard else None,
                checkpoints=outputs.checkpoints if outputs else None,
                deadline=started + plan.seconds(),
            )
        )
        planner = Planner(job, plan, table)
        planner.head_start()
        images = planner.with_validation(
            divided(surveyed(table, bank, cluster, progress), plan, options.corrections)
        )
        for line in _changes(table, images):
            progress.note(line)
        if outputs:
            identity = {
                "data": images.fingerprint(),
                "precision": job.hardware.precision,
                "devices": cluster.size,
            }
            identity |= plan.given() | {"backbone": planner.backbone.digest} | job.own.described()
            if cluster.agree(cluster.leads and outputs.begin(identity, resume=options.resume)):
                from regraft.api.load import load

                progress.note(f"{outputs.model} is already finished.")
                return load(outputs.model, module=module, device=options.device)

        model, run = finish(job, planner.fit(images), images, command=command, started=started)
        if outputs and cluster.leads:
            model.manifest = outputs.write_model(model.manifest, model.scorer)
            run.write(outputs.run)
            outputs.end()
        elif options.sanity_check:
            progress.note("The sanity check passed: a batch went through every step. Nothing was saved.")
            return model
    for line in (*model.manifest.decisions, str(verdict(run.content))):
        progress.note(line)
    progress.note(_closing(outputs, time.monotonic() - started))
    return model


def _take(kind: type, settings: dict[str, Any]) -> dict[str, Any]:
    """Remove from `settings` the fields of this dataclass, and return them."""
    return {item.name: settings.pop(item.name) for item in fields(kind) if item.name in settings}


def _read(
    data: object, reading: DataOptions, options: RunOptions, plan: Recipe, *, split_is_a_flag: bool
) -> tuple[ImageTable, Recipe]:
    table = scan(data, reading)
    if options.corrections:
        Path(options.corrections).stat()  # a wrong path should not wait for every image to be read
    if options.split_from:
        if split_is_a_flag:
            raise SettingsError("--split and --split-from contradict each other. Drop one.")
        table = reuse_split(table, options.split_from)
    check_trainable(table)
    has_own_split = options.split_from or table.counts().keys() != {"train"}
    return table, replace(plan, split=None) if has_own_split and not split_is_a_flag else plan


def _changes(scanned: ImageTable, images: Images) -> list[str]:
    lost = images.table.skipped[len(scanned.skipped) :]
    unreadable = [f"Skipped {len(lost):,} that cannot be read:", *list_skipped(lost)] if lost else []
    return [*unreadable, *images.table.reading[len(scanned.reading) :]]


def _one_batch(table: ImageTable, plan: Recipe) -> tuple[ImageTable, Recipe]:
    """A few images of each class from each split, and one epoch."""
    each = max(5 if plan.split else 2, (plan.batch_size or 32) // len(table.classes))
    seen: Counter[object] = Counter()
    kept = []
    for sample in table.samples:
        seen[sample.split, sample.labels] += 1
        if seen[sample.split, sample.labels] <= each:
            kept.append(sample)
    frozen = (
        plan.head == "stacked"
        and not plan.asks_for_tuning()
        and (plan.effort == "fast" or plan.freeze == "all")
    )
    return replace(table, samples=kept), plan if frozen or plan.epochs == 0 else replace(plan, epochs=1)


def _command(data: object, out: object, recipe: object, settings: Mapping[str, Any]) -> str:
    """The command line that repeats the run."""
    words = [
        "regraft",
        "train",
        str(data) if isinstance(data, str | Path) else "DATA",
        "-o",
        str(out or "MODEL"),
    ]
    given = (recipe.given() if isinstance(recipe, Recipe) else {"recipe": recipe}) | dict(settings)
    for name, value in given.items():
        if isinstance(value, dict):
            value = ",".join(f"{label}={weight}" for label, weight in value.items())
        if value is None or name in ("resume", "overwrite"):
            continue
        words += (
            [flag(name if value else f"no_{name}")] if isinstance(value, bool) else [flag(name), str(value)]
        )
    return shlex.join(words)


def _closing(outputs: Outputs | None, seconds: float) -> str:
    if outputs is None:
        return f"Trained in {duration(seconds)}. model.save(FOLDER) writes the model and its report."
    return (
        f"Trained in {duration(seconds)}.\n"
        f"  Report:  {outputs.run / 'report.html'}\n"
        f"  Predict: regraft predict {shlex.quote(str(outputs.model))} PHOTOS"
    )
