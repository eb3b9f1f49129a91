"""The folders that hold images, as a tree."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from regraft.data.layouts.archives import ARCHIVE_SUFFIX
from regraft.data.words import nfc


@dataclass
class Node:
    path: str = ""  # of the first folder, where several were merged
    folders: list[str] = field(default_factory=list)  # those whose images lie right here
    loose: int = 0  # images right here
    total: int = 0  # images here and below
    children: dict[str, "Node"] = field(default_factory=dict)

    @property
    def level(self) -> int:
        return self.path.count("/")

    def all_folders(self) -> Iterator[str]:
        yield from self.folders
        for child in self.children.values():
            yield from child.all_folders()

    def branches(self) -> dict[str, "Node"]:
        """The sub-folders that divide the images here, past wrappers. Empty if most images lie loose."""
        if 2 * self.loose > self.total:
            return {}
        if len(self.children) == 1:
            return next(iter(self.children.values())).branches()
        return self.children


def folder_name(part: str) -> str:
    return nfc(ARCHIVE_SUFFIX.sub("", part)).strip() or part


def tree_of(images: Mapping[str, list[str]]) -> Node:
    root = Node()
    for folder, files in images.items():
        node = root
        node.total += len(files)
        for part in folder.split("/")[:-1]:
            node = node.children.setdefault(folder_name(part), Node(f"{node.path}{part}/"))
            node.total += len(files)
        node.folders.append(folder)
        node.loose += len(files)
    return root


def merged(nodes: Iterable[Node]) -> Node:
    """The folders as if they had been copied over one another."""
    first, *rest = nodes = list(nodes)
    if not rest:
        return first
    namesakes: dict[str, list[Node]] = {}
    for node in nodes:
        for name, child in node.children.items():
            namesakes.setdefault(name, []).append(child)
    return Node(
        first.path,
        [folder for node in nodes for folder in node.folders],
        sum(node.loose for node in nodes),
        sum(node.total for node in nodes),
        {name: merged(children) for name, children in namesakes.items()},
    )
