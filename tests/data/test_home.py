"""A shell leaves `~` alone in --flag=~/file, and Python always does."""

from data_files import write_text
from shapes import TINY

import regraft


def test_corrections_and_a_saved_split_may_be_in_the_home_folder(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("os.path.expanduser", lambda path: str(path).replace("~/", f"{tmp_path}/", 1))
    first, second = regraft.scan(shapes).samples[-2:]
    write_text(tmp_path / "split.csv", f"path,split\n{first.name},test\n")
    write_text(tmp_path / "fixes.csv", f"path,corrected,action\n{second.name},,remove\n")
    regraft.train(
        shapes, tmp_path / "model", effort="fast", split_from="~/split.csv", corrections="~/fixes.csv", **TINY
    )
    rows = (tmp_path / "model-run/split.csv").read_text(encoding="utf-8")
    assert f"{first.name},{first.labels[0]},test" in rows
    assert second.name not in rows
