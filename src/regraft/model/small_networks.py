"""Two small networks to learn from, always trained from scratch."""

from collections import OrderedDict
from collections.abc import Callable

from torch import Tensor, nn


def _convolution(channels_in: int, channels: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels_in, channels, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(channels)
    )


class ResidualBlock(nn.Module):
    def __init__(self, channels_in: int, channels: int, stride: int) -> None:
        super().__init__()
        self.first = _convolution(channels_in, channels, 3, stride)
        self.second = _convolution(channels, channels, 3, 1)
        self.shortcut = _convolution(channels_in, channels, 1, stride)

    def forward(self, images: Tensor) -> Tensor:
        return (self.second(self.first(images).relu()) + self.shortcut(images)).relu()


def small_resnet(outputs: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        OrderedDict(
            stem=nn.Sequential(*_convolution(3, 16, 3, 3), nn.ReLU()),
            block1=ResidualBlock(16, 32, 3),
            block2=ResidualBlock(32, 64, 3),
            block3=ResidualBlock(64, 128, 2),
            block4=ResidualBlock(128, 256, 2),
            head=nn.Sequential(
                nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(256, outputs)
            ),
        )
    )


class GlobalMaxPool(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.amax((2, 3))


def small_cnn(outputs: int, dropout: float) -> nn.Module:
    return nn.Sequential(
        OrderedDict(
            first=nn.Sequential(nn.Conv2d(3, 32, 3), nn.MaxPool2d(2)),
            second=nn.Sequential(nn.Conv2d(32, 64, 5), nn.MaxPool2d(2), nn.Dropout2d(dropout)),
            head=nn.Sequential(GlobalMaxPool(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, outputs)),
        )
    )


# Name -> how to build it from (outputs, dropout), and its usual input size.
SMALL_NETWORKS: dict[str, tuple[Callable[[int, float], nn.Module], int]] = {
    "small-resnet": (small_resnet, 224),
    "small-cnn": (small_cnn, 32),
}
