"""The user's own module, Dataset, transform, loss and metrics."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from short_runs import TUNED, probabilities, shape_pairs, train, write_multilabel
from torch import nn
from torchvision.transforms import v2

import regraft
from regraft.errors import DataError, ModelError, SettingsError

SETTINGS = {"effort": "manual", "size": 16, "epochs": 6, "batch_size": 8, "lr": 0.02, "keep": "last"}
TWO = ("disc", "square")
TO_TENSOR = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


class Net(nn.Module):
    def __init__(self, outputs=3, end=lambda scores: scores):
        super().__init__()
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            self.convolution, self.linear, self.end = nn.Conv2d(3, 8, 3), nn.Linear(8, outputs), end

    def forward(self, images):
        return self.end(self.linear(self.convolution(images).view(len(images), 8, -1).amax(2)))


class Shapes(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.pairs, self.transform = shape_pairs(10, kinds=TWO), v2.Compose(transform)

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        picture, kind = self.pairs[index]
        return self.transform(picture), TWO.index(kind)


@pytest.fixture(scope="module")
def two():
    return {"train": shape_pairs(12, kinds=TWO), "test": shape_pairs(5, 1, TWO)}


@pytest.mark.parametrize(
    ("outputs", "end", "loss"),
    [
        (2, nn.Softmax(1), None),
        (2, nn.Softmax(1), nn.CrossEntropyLoss()),
        (2, nn.LogSoftmax(1), nn.NLLLoss()),
        (2, nn.LogSoftmax(1), lambda output, labels: -output.gather(1, labels[:, None])),
        (2, nn.Identity(), nn.NLLLoss()),
        (1, nn.Sigmoid(), None),
        (1, nn.Sigmoid(), nn.BCEWithLogitsLoss()),
        (1, lambda scores: scores.sigmoid().squeeze(1), nn.BCELoss()),
        (1, nn.Identity(), nn.BCELoss()),
    ],
)
def test_no_last_activation_is_applied_twice(two, outputs, end, loss):
    settings = SETTINGS | {"epochs": 2, "precision": "fp32", "optimizer": "sgd"}
    pictures = [picture for picture, _ in two["test"]]
    plain = train(two, module=Net(outputs), **settings)
    model = train(two, module=Net(outputs, end), loss=loss, **settings)
    assert model.history[-1]["val_loss"] == pytest.approx(plain.history[-1]["val_loss"], abs=1e-4)
    np.testing.assert_allclose(probabilities(model, pictures), probabilities(plain, pictures), atol=1e-4)


def test_a_sigmoid_network_recovers_from_confident_mistakes(two):
    module = Net(1, nn.Sigmoid())
    nn.init.constant_(module.linear.bias, 10)  # its output rounds to 1 in 16 bits
    assert train(two, module=module, **SETTINGS | {"epochs": 12, "lr": 0.05}).metrics["test"]["accuracy"] == 1


def test_a_module_is_copied_trained_saved_and_loaded(shapes, tmp_path):
    module = Net()
    model = train(shapes, tmp_path / "model", module=module, **SETTINGS)
    assert model.metrics["test"]["accuracy"] > 0.9
    assert isinstance(model.module, Net) and torch.equal(module.linear.weight, Net().linear.weight)
    loaded = regraft.load(tmp_path / "model", module=Net())
    np.testing.assert_allclose(*(probabilities(each, shapes / "test") for each in (loaded, model)), atol=1e-6)
    with pytest.raises(ModelError, match="module="):
        regraft.load(tmp_path / "model")


def test_a_sigmoid_network_learns_several_labels(tmp_path):
    model = train(write_multilabel(tmp_path), module=Net(2, nn.Sigmoid()), loss=nn.BCELoss(), **SETTINGS)
    assert model.metrics["test"]["mean_average_precision"] > 0.9


def test_a_dataset_of_tensors_is_its_pictures_and_a_normalised_one_is_refused():
    tensors, pictures = (
        train(Shapes(steps), module=Net(2), **SETTINGS) for steps in (TO_TENSOR, [v2.Identity()])
    )
    assert torch.equal(tensors.module.linear.weight, pictures.module.linear.weight)
    with pytest.raises(DataError, match="already normalised"):
        train(Shapes([*TO_TENSOR, v2.Normalize([0.5] * 3, [0.25] * 3)]), module=Net(2), **SETTINGS)


def test_a_transform_changes_the_training_images_only(two):
    def swap_red_and_green(picture):
        return v2.Compose(TO_TENSOR)(picture)[[1, 0, 2]]

    model = train(two, module=Net(2), transform=swap_red_and_green, **SETTINGS)
    assert model.history[-1]["train_accuracy"] > 0.9 and model.metrics["test"]["accuracy"] < 0.2


def test_own_parts_also_serve_a_backbone(shapes):
    model = train(
        shapes,
        **TUNED,
        transform=v2.RandomHorizontalFlip(),
        loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 1.0])),
        metrics={"hits": lambda targets, scores: (scores.argmax(1) == targets).sum()},
    )
    assert model.history[-1]["val_hits"] > 0
    assert model.metrics["test"]["own"] == {"hits": model.metrics["test"]["correct"]}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"module": Net}, "Pass an instance"),
        ({"module": Net(5)}, r"Return \(B, 2\)"),
        ({"module": Net(2, lambda scores: (scores, scores))}, "gives a tuple"),
        ({"module": nn.Conv2d(1, 2, 3)}, "3 channels"),
        ({"module": Net(1, nn.LogSigmoid())}, "log-sigmoid"),
        ({"module": Net(1, nn.Softmax(1))}, "ends in a softmax"),
        ({"module": Net(2).requires_grad_(False)}, "Unfreeze"),
        ({"backbone": "resnet18"}, "backbone cannot apply"),
        ({"transform": v2.Compose([*TO_TENSOR, v2.Normalize([0], [1])])}, "drop Normalize"),
        ({"transform": lambda picture: 2 * v2.Compose(TO_TENSOR)(picture) - 2}, "already normalised"),
        ({"transform": v2.Resize(24)}, "size=24"),
        ({"transform": [v2.RandomHorizontalFlip()]}, "Compose"),
        ({"loss": nn.CrossEntropyLoss}, r"CrossEntropyLoss\(\)"),
        ({"loss": nn.CrossEntropyLoss(), "balance": True}, "Put it in the loss"),
        ({"loss": nn.NLLLoss(), "mixup": 0.2}, "mixup"),
        ({"metrics": [math.dist]}, "not a dict"),
        ({"metrics": {"loss": math.dist}}, "another name"),
        ({"metrics": {"rows": lambda targets, scores: scores}}, "'rows' failed"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_by_name(two, parts, message):
    with pytest.raises(SettingsError, match=message):
        train(two, **{"module": Net(2)} | SETTINGS | parts)


def test_the_example_trains_and_reloads(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_module.py"))
    assert example["main"](tmp_path / "digits") > 0.85
