"""How far a picture lies from the training images, measured against one Gaussian fitted to them all."""

import torch
from torch import Tensor, nn


class Familiarity(nn.Module):
    """Embeddings (B, D) -> distances (B,). Past `limit`, a picture is unfamiliar."""

    centre: Tensor
    scale: Tensor
    directions: Tensor  # (D, K): where training images vary most, each weighted by how much is forgiven
    limit: Tensor

    def __init__(self, width: int = 1, rank: int = 1) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))
        self.register_buffer("directions", torch.zeros(width, rank))
        self.register_buffer("limit", torch.tensor(torch.finfo(torch.float32).max))

    def forward(self, embeddings: Tensor) -> Tensor:
        # An unfitted measure has width 1 and finds everything familiar.
        offsets = (embeddings[:, : len(self.centre)] - self.centre) / self.scale
        forgiven = (offsets @ self.directions).square().sum(1)
        return (offsets.square().sum(1) - forgiven).clamp_min(0).sqrt()
