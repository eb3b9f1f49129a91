"""The command line, on a machine without PyTorch wherever that must work."""

import http.client
import json
import os
import subprocess
import tomllib
from pathlib import Path

import pytest
from deploy.support import MULTIPART, ask, encoded, form, picture, read_answer, serve_command, without_torch
from packaging.requirements import Requirement
from typer.testing import CliRunner

from regraft.cli.app import app

ROOT = Path(__file__).parents[2]


def run(*arguments):
    return subprocess.run(without_torch(*arguments), capture_output=True, encoding="utf-8")


def test_export_reports_what_it_measured(tagger, colour_folder, tmp_path):
    model, out = tagger.save(tmp_path / "model"), tmp_path / "model.onnx"
    arguments = ["export", str(model), "--data", str(colour_folder), "-o"]
    record = json.loads(CliRunner().invoke(app, [*arguments, str(out), "--json"]).stdout)
    assert (record["path"], record["bytes"], record["same_answer"]) == (str(out), out.stat().st_size, 1)
    text = CliRunner().invoke(app, [*arguments, str(tmp_path / "timm"), "--format", "timm"]).stdout
    assert "The same answer on 100.0% of 12 test images" in text


def test_predict_and_evaluate_need_no_torch(stacked_file, colour_folder):
    lines = run("predict", stacked_file, colour_folder / "test" / "NA", "--json").stdout.splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["NA"] * 4
    assert json.loads(run("evaluate", stacked_file, colour_folder, "--json").stdout)["accuracy"] == 1


def test_a_verb_that_needs_torch_names_its_fix(stacked, colour_folder, tmp_path):
    result = run("predict", stacked.save(tmp_path / "model"), colour_folder)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    assert 'pip install ".[onnx]"' in result.stderr


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM to catch")
def test_serve_answers_only_localhost_and_finishes_its_requests_when_stopped(stacked_file):
    body = form(encoded(picture(31)))
    with serve_command(stacked_file) as (process, port):
        assert ask(port, "/predict", body, MULTIPART | {"Host": "rebound.example"})[0] == 403
        assert ask(port, "/predict", body, MULTIPART | {"Host": f"localhost:{port}"})[0] == 200
        slow = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        slow.request("POST", "/predict", body[:100], MULTIPART | {"Content-Length": len(body)})
        while "regraft_queue_requests 1" not in ask(port, "/metrics")[1]:
            pass
        process.terminate()
        with pytest.raises((ConnectionError, http.client.HTTPException)):
            while True:
                ask(port, "/health")
        slow.send(body[100:])
        assert read_answer(slow)[1]["label"] == "NA"
        slow.close()
        assert (process.wait(60), process.stderr.read()) == (0, "")


def test_the_serving_requirements_are_the_projects_without_pytorch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    left_out = {"torch", "torchvision", "timm", "safetensors", "onnx", "onnxscript"}
    declared = [*project["dependencies"], *extras["onnx"], *extras["serve"]]
    listed = [line for line in (ROOT / "requirements-serve.txt").read_text().splitlines() if line[0] != "#"]
    assert listed == sorted(line for line in declared if Requirement(line).name not in left_out)
