"""One optimisation step, on whatever device and however many processes the job has."""

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from regraft.model.freezing import start_training
from regraft.model.weights import plain_tensors
from regraft.training.feed import Batch
from regraft.training.job import Job
from regraft.training.objective import Objective
from regraft.training.optimisation import make_optimizer

# Capturing a CUDA graph costs about as much as this many steps save.
_STEPS_TO_REPAY_A_GRAPH = 100


class Learner:
    def __init__(
        self, job: Job, network: nn.Module, objective: Objective, *, steps: int, head_speed: float
    ) -> None:
        self.network, self.objective, self._job = network, objective, job
        self.optimizer = make_optimizer(network, objective.recipe, head_speed)
        device = job.hardware.device
        self._scaler = torch.GradScaler(device.type, enabled=job.hardware.dtype == torch.float16)
        self._eager = network
        if job.cluster.size > 1:
            self._eager = DistributedDataParallel(network, find_unused_parameters=True)
        # A user's module may branch on its input, which a graph would freeze.
        self._wants_graph = (
            device.type == "cuda"
            and job.cluster.size == 1
            and job.own.module is None
            and steps >= _STEPS_TO_REPAY_A_GRAPH
        )
        self._graphs: dict[torch.Size, nn.Module] = {}

    def step(self, batch: Batch, rate: float) -> Tensor:
        """Returns the batch's summed loss, right answers and images (3,), without waiting for the device."""
        for group in self.optimizer.param_groups:
            group["lr"] = rate * group["speed"]
        with self._job.hardware.kernels():
            output = self._forward(batch.images)
        loss = self.objective.loss(output, batch.targets)
        # DDP averages the processes evenly, though their shares of a batch may differ.
        self._scaler.scale(loss * (batch.share * self._job.cluster.size)).backward()
        if limit := self.objective.recipe.clip:
            self._scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.network.parameters(), limit)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        right = self.objective.right(output.detach(), batch.targets).float()
        return torch.stack([loss.detach().float() * len(right), right.sum(), torch.ones_like(right).sum()])

    def share_statistics(self) -> None:
        """Each process has its own batch-norm statistics; before scoring, all take the leader's."""
        if self._job.cluster.size > 1:
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, 0)

    def state(self) -> dict[str, Tensor]:
        """All that training needs to go on, by flat names."""
        state = {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()}
        for index, moments in self.optimizer.state_dict()["state"].items():
            state |= {
                f"optimizer.{index}.{name}": tensor for name, tensor in moments.items() if tensor is not None
            }
        if self._scaler.is_enabled():
            state["loss_scale"] = torch.tensor(self._scaler.get_scale())
        return plain_tensors(state)

    def restore(self, state: dict[str, Tensor]) -> None:
        self.network.load_state_dict(under("network.", state))
        moments: dict[int, dict[str, Tensor]] = {}
        for key, tensor in under("optimizer.", state).items():
            index, name = key.split(".")
            moments.setdefault(int(index), {})[name] = tensor
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        if "loss_scale" in state:
            self._scaler.load_state_dict(self._scaler.state_dict() | {"scale": float(state["loss_scale"])})

    def _forward(self, images: Tensor) -> Tensor:
        if self._wants_graph:
            self._wants_graph = False
            self._graphs[images.shape] = self._captured(images)
        return self._graphs.get(images.shape, self._eager)(images)

    def _captured(self, images: Tensor) -> nn.Module:
        """Forward and backward as CUDA graphs: a small network otherwise waits on Python between kernels."""
        weights = plain_tensors(self.network.state_dict())
        wrapper = nn.Sequential(self.network)  # capture replaces `forward`, which the network must keep
        stream = torch.cuda.current_stream()
        try:
            torch.cuda.make_graphed_callables(wrapper, (images.clone(),), allow_unused_input=True)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # some timm networks do what a graph cannot record
            return self.network
        finally:
            torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current
            self.network.load_state_dict(weights)  # the rehearsal moved the batch-norm statistics
            start_training(self.network)
        return wrapper


def under(prefix: str, state: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
