"""Random changes that keep the label, applied to a whole batch on its own device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

_LUMA = (0.299, 0.587, 0.114)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for a CUDA device. Apple's GPUs may read such a copy after its source is freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    hflip: bool = False
    vflip: bool = False
    rotate: float = 0.0  # degrees either way
    crop: float = 1.0  # the least share of each side that a random crop keeps
    jitter: float = 0.0  # of brightness, contrast and saturation

    def __call__(self, pixels: Tensor, size: int) -> Tensor:
        """Pixels (B, R, R, 3) from 0 to 255 -> floats (B, size, size, 3), around the central square."""
        count, side = pixels.shape[:2]
        # Drawn on the CPU, so that a seed means the same on every device.
        draws = send(2 * torch.rand(9, count, 1, 1, 1) - 1, pixels.device)
        if self.hflip:
            pixels = torch.where(draws[0] > 0, pixels.flip(2), pixels)
        if self.vflip:
            pixels = torch.where(draws[1] > 0, pixels.flip(1), pixels)
        if self.rotate or self.crop < 1:
            pixels = self._turned_and_cropped(pixels.float(), size, *draws[2:6].flatten(1))
        else:
            edge = (side - size) // 2
            pixels = pixels[:, edge : edge + size, edge : edge + size].float()
        return self._recoloured(pixels, *(1 + self.jitter * draws[6:])) if self.jitter else pixels

    def _turned_and_cropped(
        self, pixels: Tensor, size: int, turn: Tensor, zoom: Tensor, x: Tensor, y: Tensor
    ) -> Tensor:
        angle = turn * math.radians(self.rotate)
        kept = size / pixels.shape[1] * (1 - (1 - self.crop) * zoom.abs())
        slack = 1 - kept if self.crop < 1 else 0
        cos, sin = kept * angle.cos(), kept * angle.sin()
        affine = torch.stack([cos, -sin, x * slack, sin, cos, y * slack], 1).view(-1, 2, 3)
        grid = F.affine_grid(affine, [len(pixels), 3, size, size], align_corners=False)
        # Clamping repeats the border, which Apple's GPUs cannot do as a padding mode.
        inner = 1 - 1 / pixels.shape[1]
        moved = F.grid_sample(pixels.permute(0, 3, 1, 2), grid.clamp(-inner, inner), align_corners=False)
        return moved.permute(0, 2, 3, 1)

    @staticmethod
    def _recoloured(pixels: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor) -> Tensor:
        grey = (pixels * send(torch.tensor(_LUMA), pixels.device)).sum(3, keepdim=True)
        pixels = torch.lerp(grey.mean((1, 2), keepdim=True), torch.lerp(grey, pixels, saturation), contrast)
        return (pixels * brightness).clamp(0, 255)


def mix(images: Tensor, targets: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Mixup: blend each image, and its target (B, C), with its neighbour's."""
    share = float(torch.distributions.Beta(alpha, alpha).sample())
    return images.lerp(images.roll(1, 0), share), targets.lerp(targets.roll(1, 0), share)
