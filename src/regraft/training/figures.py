"""A fitted model's honest figures, and the audit of the images behind them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regraft.analysis.duplicates import describe_copies
from regraft.analysis.groups import class_survives
from regraft.analysis.metrics import measure
from regraft.analysis.outliers import find_outliers
from regraft.analysis.results import Findings, Metrics, Scored
from regraft.analysis.shortcuts import find_shortcuts
from regraft.analysis.suspects import find_suspects
from regraft.training.intake import Images, fact_arrays
from regraft.training.job import Fitted, HeldOut


def answers_by_split(fitted: Fitted, images: Images) -> list[HeldOut]:
    """The most trustworthy first. This is the only place where a test image meets the model."""
    answers = [fitted.held_out] if fitted.held_out else []
    for split in ("val", "test"):
        rows = images.table.rows(split)
        if len(rows) and split not in (known.split for known in answers):
            answers.insert(
                0, HeldOut(split=split, rows=rows, probabilities=fitted.score(images.samples(rows)))
            )
    return answers


def figures(answers: HeldOut, fitted: Fitted, images: Images, thresholds: Sequence[float] | None) -> Scored:
    rows, table = answers.rows, images.table
    # Cross-validation and the held-out part leave copies out together.
    declared = answers.split in ("val", "test")
    leaked = ~images.without_copies_in(rows, table.rows("train")) if declared else np.zeros(len(rows), bool)
    partly = bool(leaked.any() and not leaked.all())
    counted = ~leaked if partly else slice(None)

    def measured(chosen: np.ndarray | slice) -> Metrics:
        kept = rows[chosen]
        return measure(
            answers.probabilities[chosen],
            images.targets[kept],
            table.classes,
            thresholds,
            images.groups[kept],
        )

    return Scored(
        split=answers.split,
        rows=rows,
        probabilities=answers.probabilities,
        leaked=leaked,
        metrics=measured(counted),
        with_leaks=measured(slice(None)) if partly else None,
        on_original_labels=_before_corrections(answers, counted, fitted, images, thresholds)
        if declared
        else None,
        chose_the_model=answers.chose_the_model,
    )


def _before_corrections(
    answers: HeldOut,
    counted: np.ndarray | slice,
    fitted: Fitted,
    images: Images,
    thresholds: Sequence[float] | None,
) -> Metrics | None:
    """Relabelling or removing the images that a model gets wrong would otherwise flatter it unseen."""
    if images.uncorrected is None:
        return None
    table = images.table
    before = {sample.name: sample for sample in images.uncorrected.samples}
    now, gone_names = images.samples(answers.rows), before.keys() - {sample.name for sample in table.samples}
    removed = [before[name] for name in sorted(gone_names) if before[name].split == answers.split]
    if not removed and all(before[sample.name].labels == sample.labels for sample in now):
        return None
    samples = [before[sample.name] for sample in images.samples(answers.rows[counted])] + removed
    scores = np.concatenate([answers.probabilities[counted], *([fitted.score(removed)] if removed else [])])
    # A class that the corrections emptied is one that the model never answers.
    gone = tuple(label for label in images.uncorrected.classes if label not in table.classes)
    original = replace(table, samples=samples, classes=table.classes + gone)
    cuts = thresholds and [*thresholds, *[0.5] * len(gone)]
    return measure(np.pad(scores, ((0, 0), (0, len(gone)))), original.targets(), original.classes, cuts)


def audit_findings(
    images: Images,
    answers: Sequence[HeldOut],
    outliers: tuple[np.ndarray, np.ndarray] | None,
    thresholds: Sequence[float] | None,
) -> Findings:
    """`answers` cover different rows; `outliers` holds distances and their rows."""
    table = images.table
    digests, signatures, sizes = fact_arrays(table, images.bank)
    formats = [images.bank.facts[sample.name].format for sample in table.samples]
    findings = Findings(
        copies=describe_copies(
            images.copies, digests, [sample.split for sample in table.samples], images.targets
        ),
        outliers=find_outliers(*outliers) if outliers else (),
        shortcuts=find_shortcuts(sizes, formats, signatures, images.targets, images.groups),
    )
    if not answers:
        return findings
    rows = np.concatenate([part.rows for part in answers])
    probabilities = np.concatenate([part.probabilities for part in answers])
    vouched = class_survives(images.targets, images.groups)[rows]
    rows, probabilities = rows[vouched], probabilities[vouched]
    return replace(
        findings,
        suspects=find_suspects(probabilities, images.targets[rows], rows, thresholds, classes=table.classes),
    )
