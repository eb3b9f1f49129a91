"""Which columns of a sheet hold the labels, the split and the group."""

from collections import Counter
from collections.abc import Collection, Sequence

from regraft.data.layouts.cells import flag_of, is_flag, is_flags
from regraft.data.layouts.finder import as_path
from regraft.data.layouts.sheet import Sheet
from regraft.data.options import NO_COLUMN, DataOptions
from regraft.data.table import Split
from regraft.data.words import is_image, is_plain_split, listed, nfc, split_of, vocabulary
from regraft.errors import DataError

_LABEL_WORDS = vocabulary(
    "label labels class classes category categories target targets tag tags choice choices classname classid "
    "labelname classification"
)
_QUALIFIERS = vocabulary("name names id idx index true image img ground truth gt")
_SPLIT_WORDS = vocabulary("split splits set subset partition usage")
# The widest group comes first: a patient's lesions belong together.
_GROUP_WORDS = ("group", "patient", "subject", "specimen", "video", "lesion")
_REMARK_WORDS = vocabulary(
    "note notes remark remarks comment comments description caption url link author photographer license "
    "licence annotator annotation created updated date time timestamp width height fold kfold xmin xmax ymin "
    "ymax bbox hash checksum bytes source split partition"
)
# Columns that mark the output of `predict`, a run's predictions.csv, and corrections.csv.
_OWN_HEADERS = (
    vocabulary("path probability unfamiliar"),
    vocabulary("path label predicted probability leaked"),
    vocabulary("path label corrected action"),
)


def is_own_output(sheet: Sheet) -> bool:
    """Whether regraft wrote this table, under whatever name. People have a `corrected_by` or a `probability` too."""
    return any(header.issubset(sheet.header) for header in _OWN_HEADERS)


def check_chosen(sheets: Sequence[Sheet], options: DataOptions) -> None:
    for flag, name in (("--split-column", options.split_column), ("--group-column", options.group_column)):
        if name and name.casefold() != NO_COLUMN and all(sheet.position(name) is None for sheet in sheets):
            raise sheets[0].no_column(name, flag)


def split_and_group(
    sheet: Sheet, options: DataOptions, labels: Collection[int] = (), classes: Collection[str] = ()
) -> tuple[int | None, int | None]:
    """`labels` are the columns of labels, if they are settled; `classes`, those taken from outside the sheet."""
    split = _split_column(sheet, options.split_column, labels)
    if options.group_column is not None:
        return split, _chosen_column(sheet, options.group_column)

    def may_be_labels(column: int) -> bool:
        values = set(sheet.columns[column]) - {""}
        like_classes = not classes or len(values) == len(classes) or values.issubset(classes)
        return like_classes and not labels and not _candidates(sheet, {split, column})

    free = _free(sheet, {*labels, split})
    for word in _GROUP_WORDS:
        for column in free:
            if sheet.words(column) in ((word, "id"), (f"{word}id",)):
                return split, column
            # With nothing else to be the label, a 'group' or a 'subject' is it.
            is_named = sheet.words(column) == (word,) and not is_flags(sheet.columns[column])
            if is_named and not (word in ("group", "subject") and may_be_labels(column)):
                return split, column
    return split, None


def _chosen_column(sheet: Sheet, name: str) -> int | None:
    return None if name.casefold() == NO_COLUMN else sheet.position(name)


def _split_column(sheet: Sheet, chosen: str | None, taken: Collection[int | None]) -> int | None:
    if chosen is not None:
        return _chosen_column(sheet, chosen)
    free = [column for column in _free(sheet, taken) if not _LABEL_WORDS.intersection(sheet.words(column))]
    for column in free:
        if sheet.words(column)[:1] == ("is",) and _flagged_split(sheet, column):
            return column
        values = set(sheet.columns[column]) - {""}
        is_named = _SPLIT_WORDS.intersection(sheet.words(column))
        if sheet.words(column) in (("split",), ("partition",)) or (
            all(map(split_of, values))
            and (is_named or (all(map(is_plain_split, values)) and "train" in map(split_of, values)))
        ):
            return column
    return None


def read_splits(sheet: Sheet, column: int) -> list[Split | None]:
    cells = sheet.columns[column]
    if flagged := _flagged_split(sheet, column):
        other: Split = "test" if flagged == "train" else "train"
        return [flagged if flag_of(cell) else other for cell in cells]
    if unknown := sorted(cell for cell in set(cells) if cell and not split_of(cell)):
        raise DataError(
            f"{sheet.path}: {sheet.title(column)} holds {listed(map(repr, unknown))}, which is not train, "
            "val or test. Correct it, or pass --split-column none."
        )
    return list(map(split_of, cells))


def _flagged_split(sheet: Sheet, column: int) -> Split | None:
    """The split that a column such as is_valid marks."""
    return split_of(" ".join(sheet.words(column))) if is_flags(sheet.columns[column]) else None


def chosen_labels(sheet: Sheet, chosen: str) -> list[int]:
    """Empty if the sheet lacks one of them."""
    if (whole := sheet.position(chosen)) is not None:
        return [whole]
    columns = [sheet.position(name) for name in chosen.split(",")]
    return [] if None in columns else [column for column in columns if column is not None]


def named_labels(sheet: Sheet, taken: Collection[int | None] = ()) -> list[int]:
    """The columns that are named most like 'label'."""
    named = [column for column in _free(sheet, taken) if _LABEL_WORDS.intersection(sheet.words(column))]
    plain = [c for c in named if (_LABEL_WORDS | _QUALIFIERS).issuperset(sheet.words(c))]
    # 'has_label' or 'price_tag' among other 0/1 columns is one more of them.
    flags = [column for column in _free(sheet, taken) if is_flags(sheet.columns[column])]
    if not plain and set(named) < set(flags) and len(named) == 1:
        return []
    exact = [column for column in plain if sheet.header[column].casefold() in ("label", "labels")]
    return exact or plain or named


def label_columns(sheet: Sheet, taken: Collection[int | None], known: Collection[str]) -> list[int]:
    """One column of labels, several of 0 and 1, or none. `known` are the classes that folders give."""
    candidates = named_labels(sheet, taken) or _candidates(sheet, taken)
    if len(candidates) == 1 and _spills_over(sheet, candidates[0]):
        raise DataError(
            f"{sheet.path}: some rows go on past {sheet.title(candidates[0])}. Put quotation marks around a "
            "cell with several labels, or pass --label-column to ignore the rest."
        )
    if len(candidates) == 1 and _is_measurement(sheet.columns[candidates[0]]):
        raise DataError(
            f"{sheet.path}: {sheet.title(candidates[0])} holds measurements, and regraft learns classes. "
            "Sort them into a few classes, or name a column of classes with --label-column."
        )
    if len(candidates) < 2 or (
        sheet.header and all(_is_meant_as_flags(sheet.columns[c]) for c in candidates)
    ):
        return candidates
    familiar = [column for column in candidates if all(nfc(cell) in known for cell in sheet.columns[column])]
    spelt = [column for column in candidates if not all(map(_is_number, sheet.columns[column]))]
    if len(familiar) == 1:
        return familiar
    if len(spelt) == 1 and all(same_partition(sheet.columns[spelt[0]], sheet.columns[c]) for c in candidates):
        return spelt  # the others number the same classes
    raise DataError(
        f"{sheet.path}: the labels may be in {listed(map(sheet.title, candidates), 20)}. "
        "Name one with --label-column, or several 0/1 columns with commas between them."
    )


def _spills_over(sheet: Sheet, column: int) -> bool:
    """Whether an unnamed column follows that only some rows fill, as after a comma in an unquoted cell."""
    after = column + 1
    if after in (len(sheet.columns), sheet.image) or not sheet.is_unnamed(after):
        return False
    return any(sheet.columns[after]) and not all(map(str.isdigit, sheet.columns[after]))


def _free(sheet: Sheet, taken: Collection[int | None]) -> list[int]:
    return [
        column
        for column, cells in enumerate(sheet.columns)
        if column != sheet.image and column not in taken and any(cells) and not sheet.is_unnamed(column)
    ]


def _candidates(sheet: Sheet, taken: Collection[int | None]) -> list[int]:
    columns = [
        column
        for column in _free(sheet, taken)
        if is_flags(sheet.columns[column]) or not _REMARK_WORDS.intersection(sheet.words(column))
        if not is_image(as_path(sheet.columns[column][0]))
    ]
    # Labels repeat; ids, sizes and captions hardly do.
    repeating = [
        column for column in columns if len(set(sheet.columns[column])) <= 0.8 * len(sheet.columns[column])
    ]
    varied = [column for column in repeating if len(set(sheet.columns[column])) > 1]
    flags = [column for column in repeating if is_flags(sheet.columns[column])]
    return sorted({*varied, *flags}) if set(varied) & set(flags) else varied or repeating


def _is_meant_as_flags(cells: Sequence[str]) -> bool:
    """A stray value is then reported by name, which helps more than a list of columns."""
    return sum(count for cell, count in Counter(cells).items() if is_flag(cell)) >= 0.9 * len(cells)


def _is_measurement(cells: Sequence[str]) -> bool:
    values = set(cells) - {""}
    fractions = [value for value in values if "." in value.rstrip("0").rstrip(".")]
    return len(fractions) > max(20, len(values) / 2) and all(map(_is_number, values))


def _is_number(cell: str) -> bool:
    return cell.replace(".", "", 1).lstrip("-").isdigit()


def same_partition(one: Sequence[str], other: Sequence[str]) -> bool:
    return len(set(one)) == len(set(other)) == len(set(zip(one, other, strict=True)))
