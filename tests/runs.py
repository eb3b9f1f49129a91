"""Training runs to interrupt, in this process or in one of their own."""

import os
import subprocess
import sys

import pytest
from shapes import TINY

import regraft

FROZEN = {"effort": "fast", **TINY}
STACKED = {"epochs": 3, "hflip": True, "vflip": False, **TINY}
PLAIN = {"backbone": "small-cnn", "epochs": 3, "batch_size": 8, "dropout": 0.1, "mixup": 0.2}

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals, links or resource limits")


def flags(settings):
    words = []
    for name, value in settings.items():
        flag = ("no-" if value is False else "") + name.replace("_", "-")
        words += [f"--{flag}"] if isinstance(value, bool) else [f"--{flag}", str(value)]
    return words


def start(data, out, settings, *, through=(), **options):
    """`regraft train` in a process of its own; `through` names a launcher."""
    command = [sys.executable, *through, "-m", "regraft", "train", data, "-o", out, *flags(settings)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def wait_for(process, words):
    seen = ""
    while words not in seen:
        line = process.stderr.readline()
        assert line, f"it ended without saying {words!r}:\n{seen}"
        seen += line


def finish(process):
    """The exit status, the output and the notes, once no process of the job is left to write them."""
    try:
        output, notes = process.communicate(timeout=600)
    finally:
        process.kill()
    return process.returncode, output, notes


def interrupt(data, out, settings, *, after=1):
    def press_ctrl_c(row):
        if row["epoch"] == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        regraft.train(data, out, callback=press_ctrl_c, **settings)


def weights(model):
    return regraft.load(model).manifest.weights_sha256


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
