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
def test_check_says_when_training_would_stop(photos, broken, cause):
    for name in broken:
        (photos / name).write_bytes(b"")
    found = json.loads(scan(photos, "--check", "--json").stdout)
    assert [item["path"] for item in found["skipped"]] == [str(photos / name) for name in broken]
    assert cause in found["reading"][-1]


def test_check_lists_every_unreadable_image(photos):
    files = list(photos.rglob("*.png"))
    for file in files:
        file.write_bytes(b"")
    result = scan(photos, "--check")
    assert result.returncode == 0
    assert all(f"{file}: " in result.stdout for file in files)


def test_flags_reach_the_reading(photos):
    found = json.loads(scan(photos, "--json", "--label-pattern", r"/([01])\.png").stdout)
    assert (found["class_counts"], found["unlabelled"]) == ({"0": 2, "1": 1}, 28)
