"""The usual shapes of JSON, Python literals and data frames, as rows of text."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from regraft.data.words import is_image, is_plain_split

Grid = list[list[str]]


def cell_text(value: Any) -> str:
    """A list becomes JSON, a missing value nothing, and a spreadsheet's 7.0 the 7 that was typed."""
    if isinstance(value, str):
        return value.strip()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bytes) or value != value:
        return ""
    if isinstance(value, list | tuple | set):
        return json.dumps([cell_text(item) for item in value], ensure_ascii=False)
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def frame_grid(frame: Any) -> Grid:
    """A pandas DataFrame, with its index if that is more than a row count."""
    if any(frame.index.names) or frame.index.dtype.kind not in "iu":
        frame = frame.reset_index(allow_duplicates=True)
    cells = frame.astype(object).where(frame.notna(), None)
    return [list(map(cell_text, row)) for row in [cells.columns, *cells.itertuples(index=False, name=None)]]


def value_grids(value: Any) -> dict[str, Grid]:
    """The tables in a parsed document, by name; a lone table has the name ''."""
    if not isinstance(value, Mapping):
        return {"": _list_grid(value)} if isinstance(value, list | tuple) else {}
    value = {cell_text(key): item for key, item in value.items()}
    nested = {key: item for key, item in value.items() if isinstance(item, Mapping | list | tuple)}
    if {"images", "annotations", "categories"} <= nested.keys():
        return {"": _list_grid(list(_coco_records(value)))}
    if {"columns", "data"} <= nested.keys():
        return {"": _list_grid([value["columns"], *value["data"]])}
    if any(map(is_image, value)) or not nested:
        return {"": _keyed_grid(value)}
    if all(map(is_plain_split, nested)):
        return {
            f"{key}/{name}".rstrip("/"): grid
            for key in nested
            for name, grid in value_grids(nested[key]).items()
        }

    members = {
        key: list(item.values() if isinstance(item, Mapping) else item) for key, item in nested.items()
    }
    of_images = [key for key, own in members.items() if own and all(map(_names_image, own))]
    is_lists = not any(isinstance(item, Mapping) for item in nested.values())
    if is_lists and len(of_images) > 1 and len(of_images) == sum(map(bool, members.values())):
        return {"": [["image", "label"], *([file, key] for key in of_images for file in members[key])]}
    if (
        len({len(own) for own in members.values()}) == 1
        and len(members) > 1
        and _is_columns(nested, of_images)
    ):
        return {"": _list_grid([list(members), *zip(*members.values(), strict=True)])}
    if len(nested) == len(value) > 1 and not any(map(_holds_table, nested.values())):
        return {"": _keyed_grid(value)}
    return {key: grid for key, item in nested.items() for grid in list(value_grids(item).values())[:1]}


def _names_image(value: Any) -> bool:
    # 'apple_pie/1005649' is a path without its suffix.
    return isinstance(value, str) and (is_image(value) or "/" in value)


def _is_columns(nested: Mapping[str, Any], of_images: list[str]) -> bool:
    """{'file': [...], 'label': [...]}, or the same keyed by row number, as pandas writes it."""
    first = next(iter(nested.values()))
    if isinstance(first, Mapping):
        return all(str(key).isdigit() for key in first)
    return bool(of_images) or len(first) > len(nested)


def _holds_table(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(is_image(str(key)) for key in value)
    return any(isinstance(item, Mapping | list | tuple) for item in value)


def _keyed_grid(value: Mapping[str, Any]) -> Grid:
    return _list_grid(
        [
            {"image": key, **(item if isinstance(item, Mapping) else {"label": item})}
            for key, item in value.items()
        ]
    )


def _list_grid(items: list[Any] | tuple[Any, ...]) -> Grid:
    if not all(isinstance(item, Mapping) for item in items):
        return [list(map(cell_text, item if isinstance(item, list | tuple) else [item])) for item in items]
    records = [dict(_fields(_label_studio_record(item))) for item in items]
    header = list(dict.fromkeys(key for record in records for key in record))
    return [header, *([record.get(key, "") for key in header] for record in records)]


def _fields(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, Mapping) and "choices" not in value:
            yield from _fields(value, f"{prefix}{key}.")
        else:
            yield (
                f"{prefix}{key}".strip(),
                cell_text(value["choices"] if isinstance(value, Mapping) else value),
            )


def _label_studio_record(task: Mapping[str, Any]) -> Mapping[str, Any]:
    """A task's data, with the choices of its last annotation. Other records pass as they are."""
    if not (isinstance(task.get("data"), Mapping) and isinstance(task.get("annotations"), list)):
        return task
    done = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
    results = done[-1].get("result", []) if done else []
    choices = {
        r.get("from_name", "choice"): r["value"]["choices"] for r in results if "choices" in r["value"]
    }
    return {**task["data"], **choices}


def _coco_records(coco: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    names = {category["id"]: category["name"] for category in coco["categories"]}
    labels = defaultdict(set)
    for annotation in coco["annotations"]:
        labels[annotation["image_id"]].add(names[annotation["category_id"]])
    for image in coco["images"]:
        yield {"file_name": image["file_name"], "label": sorted(labels[image["id"]])}
