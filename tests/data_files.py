"""Small data sets for tests of `scan`, which opens no image: each file just holds its own name."""

from regraft.data.options import DataOptions
from regraft.data.scan import scan


def write(root, *names):
    for name in names:
        write_text(root / name, name)
    return root


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def fill(root, *folders):
    """Put 1.jpg and 2.jpg in each folder."""
    return write(root, *(f"{folder}/{number}.jpg" for folder in folders for number in (1, 2)))


def scanned(data, **options):
    return scan(data, DataOptions(**options))


def labels_of(table):
    """Name -> 'split:label+label'."""
    return {sample.name: f"{sample.split}:{'+'.join(sorted(sample.labels))}" for sample in table.samples}
