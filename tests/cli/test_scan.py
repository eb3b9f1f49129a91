import json
import subprocess
import sys

import pytest
from PIL import Image


@pytest.fixture
def photos(tmp_path):
    for label, count in (("[red]", 30), ("rare", 1)):
        (tmp_path / label).mkdir()
        for number in range(count):
            Image.new("RGB", (8, 8)).save(tmp_path / label / f"{number}.png")
    return tmp_path


def scan(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "regraft", "scan", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_scan_describes_the_data_without_heavy_imports(photos):
    result = scan(photos)
    assert "[red] (30), rare (1)" in result.stdout
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "regraft.data.scan" in imported
    assert not imported & {"torch", "pandas", "sklearn"}


def test_check_lists_unreadable_images(photos):
    (photos / "[red]" / "0.png").write_text("not a picture")
    found = json.loads(scan(photos, "--check", "--json").stdout)
    assert (found["classes"], found["counts"], found["unlabelled"]) == (["[red]", "rare"], {"train": 30}, 0)
    assert [item["path"] for item in found["skipped"]] == [str(photos / "[red]" / "0.png")]


@pytest.mark.parametrize(
    ("broken", "cause"), [(["[red]/0.png", "[red]/1.png"], "over 5%"), (["rare/0.png"], "class 'rare'")]
)
def test_too_many_unreadable_images_stop(photos, broken, cause):
    for name in broken:
        (photos / name).write_bytes(b"")
    result = scan(photos, "--check", "--json")
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert "Traceback" not in result.stderr


def test_flags_reach_the_reading(photos):
    found = json.loads(scan(photos, "--json", "--label-pattern", r"/([01])\.png").stdout)
    assert (found["class_counts"], found["unlabelled"]) == ({"0": 2, "1": 1}, 28)
