import json

import pytest
from colour_model import colour_model, command

from regraft.api.inspection import inspect


def test_resnet18_has_its_published_figures(capsys):
    record = json.loads(command(capsys, "inspect", "resnet18", "--classes", 102, "--json").out)
    assert record["parameters"] == record["trainable"] == 11_228_838
    assert 1.81e9 < record["macs"] < 1.82e9
    assert (record["layers"][0]["name"], record["layers"][0]["output"]) == ("conv1", [64, 112, 112])
    assert "Parameters: 11,181,642" in command(capsys, "inspect", "resnet18", "--classes", 10).out


def test_attention_is_counted():
    tokens, width, blocks = 17, 192, 12
    block = 12 * tokens * width**2 + 2 * tokens**2 * width
    expected = 16 * (3 * 16 * 16) * width + blocks * block + 2 * width
    assert inspect("vit_tiny_patch16_224", classes=2, size=64).macs == expected


def test_a_model_shows_what_its_recipe_trained():
    frozen, tuned = colour_model(recipe={"freeze": "all"}), colour_model(recipe={"freeze": "none"})
    assert inspect(tuned).trainable == inspect(tuned).parameters == 54_339
    assert 0 < inspect(frozen).trainable <= 2_179
    assert all(parameter.requires_grad for parameter in frozen.module.parameters())


def test_filters_are_drawn_from_trained_weights_only(tmp_path, capsys):
    model, picture = colour_model().save(tmp_path / "model"), tmp_path / "filters.png"
    assert command(capsys, "inspect", "small-cnn", "--filters", picture).status == 2
    assert command(capsys, "inspect", model, "--filters", picture).status == 0
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["resnet19"], "Did you mean resnet18"),
        (["resnet18", "--classes", 0], "out of range"),
        (["small-cnn", "--size", 4], "cannot run at 4 px"),
    ],
)
def test_mistakes_are_explained(capsys, arguments, cause):
    status, _, err = command(capsys, "inspect", *arguments)
    assert status == 2 and cause in err
