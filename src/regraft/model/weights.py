"""A scorer to and from `model.safetensors`."""

import copy
import hashlib
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from regraft.errors import ModelError
from regraft.model.build import build, without_random_init
from regraft.model.familiarity import Familiarity
from regraft.model.folder import WEIGHTS, own_file
from regraft.model.manifest import CUSTOM, Manifest, damaged
from regraft.model.scorer import Scorer


def plain_tensors(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the CPU that share no memory, as safetensors needs them."""
    return {
        name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, t in state.items()
    }


def write_weights(scorer: Scorer, folder: Path) -> str:
    """Returns the file's SHA-256, for the manifest."""
    content = safetensors.torch.save(plain_tensors(scorer.state_dict()))
    (folder / WEIGHTS).write_bytes(content)
    return hashlib.sha256(content).hexdigest()


def read_scorer(folder: Path, manifest: Manifest, module: nn.Module | None = None) -> Scorer:
    """`module` is a network of the kind that the user wrote and trained; it is copied, not changed."""
    path, blueprint = own_file(folder, WEIGHTS), manifest.network
    if blueprint.architecture == CUSTOM and module is None:
        raise ModelError(
            f"{folder}: this model is a network of your own ({manifest.backbone}), and a model folder holds no code. "
            "In Python, pass one: regraft.load(path, module=...). Its ONNX export needs no code."
        )
    if blueprint.architecture != CUSTOM and module is not None:
        raise ModelError(
            f"{folder}: this model builds its own network ({manifest.backbone}). Leave out module=."
        )
    content = path.read_bytes()
    if hashlib.sha256(content).hexdigest() != manifest.weights_sha256:
        raise damaged(path, "its checksum is not the one in model.json")
    try:
        state = safetensors.torch.load(content)
        with without_random_init():
            network = build(blueprint) if module is None else copy.deepcopy(module)
        scorer = Scorer(
            network,
            manifest.preprocess,
            len(manifest.classes),
            multilabel=manifest.multilabel,
            activation=blueprint.activation,
        )
        scorer.familiarity = Familiarity(*state["familiarity.directions"].shape)
        scorer.load_state_dict(state)
    except (
        safetensors.SafetensorError,
        RuntimeError,
        AssertionError,
        KeyError,
        TypeError,
        ValueError,
    ) as cause:
        reason = " ".join(str(cause).split())[:300]
        if module is not None:
            raise ModelError(
                f"{path}: the weights do not fit this module ({reason}). Pass the one trained."
            ) from cause
        raise damaged(path, reason) from cause
    return scorer.eval()
