"""Kill training at random moments, resume each time, and compare with a run that nothing disturbed.

    python benchmarks/kills.py DATA --kills 20 --backbone test_resnet.r160_in1k --size 64 --epochs 6

Every trial starts with an empty cache and overwrites an earlier model, which must stay whole until the new
one is. Flags that this script does not know go to `regraft train`. Needs Linux or macOS.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import regraft
from regraft.errors import RegraftError


def start(data: str, folder: Path, flags: list[str]) -> subprocess.Popen:
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "regraft", "train", data, "-o", str(folder / "model"), *flags]
    environment = os.environ | {"REGRAFT_CACHE_DIR": str(folder / "cache")}
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def train(data: str, folder: Path, flags: list[str]) -> str:
    """Returns the run's notes."""
    process = start(data, folder, flags)
    notes = process.communicate()[1]
    if process.returncode:
        sys.exit(notes)
    return notes


def weights(folder: Path) -> str | None:
    """Their checksum, which loading verifies."""
    try:
        return regraft.load(folder / "model").manifest.weights_sha256
    except RegraftError:
        return None


def files(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*")} - {
        path.relative_to(folder) for path in folder.glob("cache/*")
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument(
        "--skip", type=float, default=0, help="Spare this first share of the run: the imports."
    )
    options, flags = parser.parse_known_args()
    dice, tally = random.Random(0), Counter[str]()

    with tempfile.TemporaryDirectory() as scratch:
        earlier, whole, trial = (Path(scratch, name) for name in ("earlier", "whole", "trial"))
        train(options.data, earlier, ["--backbone", "small-cnn", "--epochs", "0"])
        began = time.monotonic()
        train(options.data, whole, flags)
        seconds, old, new = time.monotonic() - began, weights(earlier), weights(whole)
        flags.append("--overwrite")

        while tally["kills"] < options.kills:
            shutil.rmtree(trial, ignore_errors=True)
            shutil.copytree(earlier, trial, ignore=shutil.ignore_patterns("cache"))
            moment, began = dice.uniform(options.skip, 1) * seconds, time.monotonic()
            process = start(options.data, trial, flags)
            try:
                notes = process.communicate(timeout=moment)[1]
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()
            else:  # it ended first, which is no kill
                if process.returncode:
                    sys.exit(notes)
                seconds = time.monotonic() - began
                continue
            survivor, notes = weights(trial), train(options.data, trial, [*flags, "--resume"])
            outcome = {
                "kills": True,
                "a whole model after the kill": survivor in (old, new),
                "resumed from a checkpoint": "Resuming after" in notes,
                "the weights of the unbroken run": weights(trial) == new,
                "the files of the unbroken run": files(trial) == files(whole),
            }
            tally.update({name: int(held) for name, held in outcome.items()})
            print(f"killed at {moment:.1f} s of {seconds:.1f}: {outcome}", file=sys.stderr)
    print(json.dumps(tally, indent=2))


if __name__ == "__main__":
    main()
