"""From the cells of a table to each image's labels."""

import ast
import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from regraft.data.layouts.sheet import Sheet
from regraft.data.words import means_no_label, nfc, vocabulary, words
from regraft.errors import DataError

Labels = tuple[str, ...] | None  # None: nobody has labelled the image

_YES = vocabulary("1 true yes y x")
_NO = vocabulary("0 -1 false no n") | {""}
_PLURALS = vocabulary("labels tags classes categories targets choices")


def flag_of(cell: str) -> bool:
    return _plain(cell) in _YES


def is_flag(cell: str) -> bool:
    return _plain(cell) in _YES or _plain(cell) in _NO


def is_flags(cells: Iterable[str]) -> bool:
    distinct = set(cells)
    if not all(map(is_flag, distinct)):
        return False
    values = set(map(_plain, distinct))
    # Beside 0, a -1 means 'unsure' rather than 'no'; and 'x' beside 'y' is a class.
    return not ({"0", "-1"} <= values or {"x", "y"} <= values)


def _plain(cell: str) -> str:
    """'1.00', '1,0' and '1e0' are all '1'."""
    try:
        return f"{float(cell.replace(',', '.')):g}"
    except ValueError:
        return cell.casefold()


def labels_from_flags(sheet: Sheet, columns: Sequence[int]) -> list[Labels]:
    for column in columns:
        if not is_flags(cells := sheet.columns[column]):
            row = next((row for row, cell in enumerate(cells) if not is_flag(cell)), None)
            fault = "mixed marks" if row is None else f"{cells[row]!r} for {sheet.columns[sheet.image][row]}"
            raise DataError(
                f"{sheet.path}: {sheet.title(column)} should be 0 or 1, but has {fault}. "
                "Correct it, or name the columns of labels with --label-column."
            )
    names = [sheet.header[column] if sheet.header else str(column + 1) for column in columns]
    marks_only = not any(
        cell and not flag_of(cell) for column in columns for cell in set(sheet.columns[column])
    )

    def labels(cells: tuple[str, ...]) -> Labels:
        present = tuple(sorted({name for name, cell in zip(names, cells, strict=True) if flag_of(cell)}))
        is_blank = not any(cells) and not marks_only
        return None if is_blank or any(map(means_no_label, present)) else present

    rows = list(zip(*(sheet.columns[column] for column in columns), strict=True))
    meanings = {cells: labels(cells) for cells in set(rows)}
    return [meanings[cells] for cells in rows]


def cell_reader(cells: set[str], origin: str, title: str, multilabel: bool | None) -> Callable[[str], Labels]:
    """How to divide a cell into labels, judged from `cells`, the values of the column `title` in all splits."""
    if broken := next((cell for cell in cells if "\n" in cell), None):
        raise DataError(
            f"{origin}: the label {broken[:40]!r} runs over several lines. Close its quotation mark."
        )
    lists = {cell: items for cell in cells if (items := _as_list(cell)) is not None}
    plain = {cell for cell in cells if cell and cell not in lists and not means_no_label(cell)}
    separator = None
    if multilabel is not False and (
        found := next((mark for mark in "|;, " if any(mark in c for c in plain)), None)
    ):
        divides = multilabel or _divides(plain, found, bool(_PLURALS.intersection(words(title))))
        if divides is None:
            example = min(cell for cell in plain if found in cell)
            raise DataError(
                f"{origin}: {example!r} may be one label or several. Pass --no-multilabel or --multilabel."
            )
        separator = found if divides else None

    def read(cell: str) -> Labels:
        if lists and not cell:  # such a column writes "none of the labels" as []
            return None
        pieces = lists.get(cell, cell.split(separator) if separator else [cell])
        labels = tuple(sorted({" ".join(nfc(piece).split()) for piece in pieces} - {""}))
        return None if any(map(means_no_label, labels)) else labels

    return {cell: read(cell) for cell in cells}.__getitem__


def _as_list(cell: str) -> list[str] | None:
    """The items of "['a', 'b']", or of Label Studio's '{"choices": ["a", "b"]}'."""
    if not cell.startswith(("[", "{", "('")):
        return None
    try:
        value = json.loads(cell)["choices"] if cell.startswith('{"choices"') else ast.literal_eval(cell)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return [str(item) for item in value] if isinstance(value, list | tuple | set) else None


def _divides(cells: set[str], separator: str, is_plural: bool) -> bool | None:
    """Whether 'cat dog' is two labels, as 'golden retriever' is not. None if the cells cannot tell."""
    if separator in "|;":
        return True
    pieces = [[piece.strip() for piece in cell.split(separator) if piece.strip()] for cell in cells]
    alone = {own[0] for own in pieces if len(own) == 1}
    several = [own for own in pieces if len(own) > 1]
    uses = Counter(piece for own in pieces for piece in set(own))
    # Labels mix freely, so there are more combinations than labels; the words of class names do not.
    recombined = len(pieces) > len(uses)
    if several and 2 * sum(alone.issuperset(own) for own in several) >= len(several):
        return True
    is_like_list = is_plural or all(map(str.isdigit, uses))
    if not alone and len({len(own) for own in pieces}) == 1:
        # 'apple rust' and 'corn rust' may be names made to one pattern, or two labels each.
        return None if (is_like_list or separator == ",") and max(uses.values(), default=0) > 1 else False
    if recombined and is_like_list:
        return True
    if separator == "," or is_plural:
        sets = set(map(frozenset, pieces))
        extends_another = any(own - {piece} in sets for own in sets for piece in own)
        return None if extends_another or recombined or any(map(alone.intersection, several)) else False
    return None if recombined else False
