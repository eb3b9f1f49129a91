"""Train a network, a Dataset, a transform, a loss and a metric of your own.

python examples/own_module.py digits-model
"""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.metrics import top_k_accuracy_score
from torch import Tensor, nn
from torch.utils.data import Dataset
from torchvision.transforms import v2

import regraft


class Digits(Dataset):
    """Items are (image, label). Leave images between 0 and 1: regraft normalises them, in prediction too."""

    def __init__(self, rows: slice) -> None:
        digits = load_digits()
        self.images = torch.tensor(digits.images[rows] / 16).float()
        self.targets = digits.target[rows]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.images[index, None], int(self.targets[index])


class DigitNet(nn.Module):
    """Takes (B, 3, 16, 16): grey pictures arrive as RGB. It may end in logits, a (log-)softmax or a sigmoid."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        self.head = nn.Linear(16 * 6 * 6, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images)).log_softmax(1)


def top_two(targets: np.ndarray, probabilities: np.ndarray) -> float:
    return top_k_accuracy_score(targets, probabilities, k=2, labels=range(10))


def main(out: Path) -> float:
    test = Digits(slice(1500, None))
    regraft.train(
        {"train": Digits(slice(1500)), "test": test},
        out,
        module=DigitNet(),
        transform=v2.RandomRotation(10, v2.InterpolationMode.BILINEAR),  # for training images only
        loss=nn.NLLLoss(),
        metrics={"top_two": top_two},
        size=16,
        epochs=4,
        lr=0.01,
    )
    # A model folder holds no code, so loading takes the network again.
    model = regraft.load(out, module=DigitNet())
    image, label = test[0]
    print(f"A {label} is taken for a {model.predict(image).label}.")
    return model.metrics["test"]["accuracy"]


if __name__ == "__main__":
    print(f"Test accuracy: {main(Path(sys.argv[1])):.1%}")
