import dataclasses
import re

import numpy as np
import pytest

from regraft.errors import SettingsError
from regraft.training.recipe import Recipe, make_recipe


def test_keywords_override_a_file_saved_by_any_editor(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes(
        "\ufeffbatch-size = 8\r\nlr = 1\r\nepochs = 2\r\n[class_weights]\r\ncat = 2\r\n".encode()
    )
    recipe = make_recipe(path, {"epochs": np.int64(5), "size": None})
    assert recipe.given() == {"epochs": 5, "batch_size": 8, "lr": 1.0, "class_weights": {"cat": 2.0}}
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.epochs = 1


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90s", 90), ("5m", 300), ("5 min", 300), ("1h30m", 5400), (2.5, 2.5)]
)
def test_time_limits_are_read_as_people_write_them(text, seconds):
    assert Recipe(time_limit=text).seconds() == seconds


def test_class_weights_come_as_text_or_by_number():
    assert Recipe(class_weights="cat=2, a=b=0.5").class_weights == {"cat": 2, "a=b": 0.5}
    assert Recipe(class_weights={0: np.float32(2), 1: 1}).class_weights == {"0": 2, "1": 1}


def test_a_flag_replaces_the_recipes_other_way_to_set_the_same_thing():
    assert make_recipe("resnet18-transfer", {"find_lr": True}).lr is None
    assert make_recipe(Recipe(find_lr=True), {"lr": 0.1}).find_lr is None
    assert make_recipe("resnet18-cosine", {"schedule": "constant"}).schedule == "constant"


def test_another_size_keeps_the_recipes_margin():
    assert make_recipe("resnet18-transfer", {"size": 64}).resize == 80
    assert make_recipe("resnet18-transfer", {"size": 320}).resize == 400
    assert make_recipe("resnet18-transfer", {"size": 64, "resize": 64}).resize == 64


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epoch": 3}, "Did you mean 'epochs'"),
        ({"epochs": -1}, "--epochs -1"),
        ({"lr": float("nan")}, "--lr nan"),
        ({"optimizer": "lion"}, "'adam', 'adamw', 'sgd'"),
        ({"freeze": "most"}, "'all', 'none'"),
        ({"time_limit": "soon"}, "90s, 5m"),
        ({"split": "60/20/30"}, "add up to 110"),
        ({"size": 64, "resize": 32}, "less than --size"),
        ({"lr": 0.1, "find_lr": True}, "contradict"),
        ({"class_weights": "cat"}, "such as cat=2"),
        ({"class_weights": np.array([1.0, 2.0])}, "such as cat=2"),
        ({"momentum": 0.9}, "without --optimizer sgd"),
        ({"period": 5, "effort": "manual"}, "without --schedule cosine"),
    ],
)
def test_a_wrong_setting_is_named_with_its_fix(settings, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        make_recipe(None, settings)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "resnet18-transfer"), ("lr = ", "not TOML"), ("epoch = 1", "not a setting"), ("lr = 0", "--lr")],
)
def test_a_wrong_file_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "mine.toml").write_text(content)
    with pytest.raises(SettingsError, match=rf"mine\.toml.*{message}"):
        make_recipe(tmp_path / "mine.toml", {})
