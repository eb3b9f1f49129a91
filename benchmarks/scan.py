"""Time `scan` against torchvision's ImageFolder on a folder of empty files.

    python benchmarks/scan.py [--files 100000] [--classes 100] [--repeats 5]

Neither opens an image. Times are the least CPU time (user and system) of the repeats.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from torchvision.datasets import ImageFolder

from regraft.data.scan import scan

TARGET_RATIO = 2


def cpu_seconds(job: Callable[[], object]) -> float:
    def used() -> float:
        return time.process_time() + os.times().children_user + os.times().children_system

    start = used()
    job()
    return used() - start


def python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--classes", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as root:
        for label in range(args.classes):
            Path(root, f"class_{label}").mkdir()
        for number in range(args.files):
            Path(root, f"class_{number % args.classes}", f"{number:07d}.jpg").touch()
        assert len(scan(root).samples) == len(ImageFolder(root)) == args.files

        script = "import sys; from torchvision.datasets import ImageFolder; ImageFolder(sys.argv[1])"
        contests = {
            "the call alone": (lambda: scan(root), lambda: ImageFolder(root)),
            "the whole command": (
                lambda: python("-m", "regraft", "scan", root),
                lambda: python("-c", script, root),
            ),
        }
        print(
            f"| {args.files:,} files | regraft, s | ImageFolder, s | Ratio (target: {TARGET_RATIO} at most) |"
        )
        print("|---|---|---|---|")
        for title, jobs in contests.items():
            rounds = [[cpu_seconds(job) for job in jobs] for _ in range(args.repeats)]
            ours, theirs = map(min, zip(*rounds, strict=True))
            print(f"| {title} | {ours:.2f} | {theirs:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
