"""The training loops and the export that the four models share."""

import copy
import itertools
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnxruntime
import safetensors.torch
import torch
from torch import Tensor, nn

from ..cell.errors import CellError
from .examples import require_examples

RESUMED_STEPS, RESUMED_RATE = 0.25, 0.1
"""Going on from an earlier version is gentle, so that it keeps what the new data does not show."""
_CURVE_POINTS = 20
_MAX_VALIDATION = 2048

Curve = list[dict[str, float]]


@dataclass(frozen=True)
class Run:
    seed: int
    effort: float
    """Scales the number of steps. Starter models use less than 1."""
    report: Callable[[float], None]
    device: str = field(default_factory=lambda: "cuda" if torch.cuda.is_available() else "cpu")
    start: Mapping[str, Tensor] | None = None
    """An earlier version's weights, to go on from."""

    def resume(self, part: nn.Module, name: str = "") -> None:
        """Give the network, or its part of this name, the earlier version's weights and scaling."""
        if self.start is None:
            return
        try:
            part.load_state_dict({key: self.start[f"{name}.{key}".lstrip(".")] for key in part.state_dict()})
        except RuntimeError as error:
            raise CellError(
                "The serving version has another shape than this data needs. Add --from-scratch."
            ) from error

    def part(self, start: float, end: float) -> "Run":
        """The same run, for a stage that takes this span of its progress."""
        return replace(self, report=lambda done: self.report(start + done * (end - start)))


@dataclass(frozen=True)
class Trained:
    network: nn.Module
    inputs: Sequence[Tensor]
    """Some rows of each of the network's inputs, to trace it with."""
    curve: Curve
    settings: dict[str, Any] = field(default_factory=dict)


class Standardize(nn.Module):
    """Scales inputs by their spread in training, but no more than `floor` allows: noise stays small."""

    mean: Tensor
    scale: Tensor

    def __init__(self, inputs: Tensor, floor: float) -> None:
        super().__init__()
        self.register_buffer("mean", inputs.mean(0))
        self.register_buffer("scale", 1 / inputs.std(0).clamp(min=floor))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) * self.scale


def mlp(inputs: int, width: int, outputs: int, dropout: float = 0, layers: int = 2) -> nn.Sequential:
    network = nn.Sequential()
    for layer in range(layers):
        network.extend([nn.Linear(width if layer else inputs, width), nn.SiLU()])
        if dropout:
            network.append(nn.Dropout(dropout))
    return network.append(nn.Linear(width, outputs))


# ONNX Runtime's sums and its softplus round differently at different batch sizes. These two do not.
def total(values: Tensor, dim: int) -> Tensor:
    return values.cumsum(dim).select(dim, -1)


def positive(values: Tensor) -> Tensor:
    """A smooth ramp that is above 0 everywhere."""
    return (values + (values * values + 1).sqrt()) / 2


def compress(values: Tensor, knee: float) -> Tensor:
    """Linear below the knee and a square root above it, so that slight and brisk motions both show."""
    return values / (values.abs() + knee).sqrt()


def split(arrays: Sequence[np.ndarray], validates: np.ndarray) -> tuple[list[Tensor], list[Tensor]]:
    """The same arrays as tensors: the training rows, then the validation rows."""
    require_examples((~validates).sum(), "to train on")
    require_examples(validates.sum(), "to validate on")
    training, validation = (
        [torch.tensor(array[rows]) for array in arrays] for rows in (~validates, validates)
    )
    return training, validation


@torch.no_grad()
def in_parts(network: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """The outputs for any number of rows, in bounded memory."""
    return torch.cat([network(part) for part in inputs.split(256)])


def fit(
    network: nn.Module,
    loss: Callable[..., Tensor],
    training: Sequence[Tensor],
    validation: Sequence[Tensor],
    run: Run,
    *,
    steps: int,
    batch: int,
    learning_rate: float,
    weight_decay: float = 0.01,
) -> Curve:
    """Minimise `loss(*batch)` with AdamW on a one-cycle schedule."""
    if run.start is not None:
        steps, learning_rate = round(RESUMED_STEPS * steps), RESUMED_RATE * learning_rate
    steps_a_point = max(round(steps * run.effort / _CURVE_POINTS), 1)
    with _descent(network, loss, training, validation, batch, run.device) as descend:
        optimizer = torch.optim.AdamW(network.parameters(), weight_decay=weight_decay, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, learning_rate, total_steps=steps_a_point * _CURVE_POINTS, pct_start=0.15
        )

        def update() -> None:
            nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
            optimizer.step()
            schedule.step()

        curve = []
        for point in range(1, _CURVE_POINTS + 1):
            curve.append({"step": point * steps_a_point, **descend(update, steps_a_point)})
            run.report(point / _CURVE_POINTS)
    return curve


def fit_as_published(
    network: nn.Module,
    loss: Callable[..., Tensor],
    training: Sequence[Tensor],
    validation: Sequence[Tensor],
    run: Run,
    *,
    optimizer: Callable[..., torch.optim.Optimizer],
    batch: int,
    epochs: int,
    epoch_steps: int | None = None,
    patience: int | None = None,
) -> Curve:
    """Descend at one rate. With `patience`, stop after so many epochs without gain, and keep the best.

    An epoch is one pass over the examples, unless `epoch_steps` says otherwise.
    """
    if epoch_steps:
        steps = max(round(epoch_steps * run.effort), 1)
    else:
        epochs, steps = max(round(epochs * run.effort), 1), max(len(training[0]) // batch, 1)
    with _descent(network, loss, training, validation, batch, run.device) as descend:
        update, curve, best, weights = optimizer(network.parameters()).step, [], 0, None
        for epoch in range(epochs):
            curve.append({"step": (epoch + 1) * steps, **descend(update, steps)})
            run.report((epoch + 1) / epochs)
            if patience and curve[epoch]["validation"] <= curve[best]["validation"]:
                best, weights = epoch, copy.deepcopy(network.state_dict())
            elif patience and epoch - best >= patience:
                break
        if weights:
            network.load_state_dict(weights)
    run.report(1)
    return curve


@contextmanager
def _descent(
    network: nn.Module,
    loss: Callable[..., Tensor],
    training: Sequence[Tensor],
    validation: Sequence[Tensor],
    batch: int,
    device: str,
) -> Iterator[Callable[[Callable[[], Any], int], dict[str, float]]]:
    """A function that takes some steps, then gives both losses. The network is on `device` meanwhile."""
    sample = torch.randperm(len(validation[0]))[:_MAX_VALIDATION]
    batches = (
        rows
        for _ in itertools.count()
        for rows in torch.randperm(len(training[0]), device="cpu").split(batch)
        if len(rows) > 1  # batch normalisation needs two
    )

    def loss_of(tensors: Sequence[Tensor], rows: Tensor) -> Tensor:
        return loss(*(tensor[rows].to(device) for tensor in tensors))

    def descend(update: Callable[[], Any], steps: int) -> dict[str, float]:
        network.train()
        losses = []
        for rows in itertools.islice(batches, steps):
            network.zero_grad()
            value = loss_of(training, rows)
            value.backward()
            losses.append(value.detach())
            update()
        network.eval()
        with torch.no_grad():
            checked = sum(loss_of(validation, rows).item() * len(rows) for rows in sample.split(256))
        if not np.isfinite(checked):
            raise CellError("Training diverged. Check that the data is in metres, radians and seconds.")
        return {"training": torch.stack(losses).mean().item(), "validation": checked / len(sample)}

    network.to(device)
    # Tensors that a loss makes must land there too. That slows every call, so a CPU does without.
    with nullcontext() if device == "cpu" else torch.device(device):
        yield descend
    network.cpu()


def export(trained: Trained) -> tuple[bytes, bytes]:
    """The network as ONNX, for any batch size, and its weights as safetensors."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists optional packages that it lacks
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            trained.network.eval(),
            tuple(tensor[:4].clone() for tensor in trained.inputs),
            dynamic_shapes=({0: torch.export.Dim("batch")},) * len(trained.inputs),
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the machine that trained it
    weights = {name: tensor.contiguous() for name, tensor in trained.network.state_dict().items()}
    return proto.SerializeToString(), safetensors.torch.save(weights)


def onnx_error(trained: Trained, network: bytes) -> float:
    """The largest difference between ONNX Runtime's outputs and torch's, over one plus their size."""
    inputs = [tensor[:: 1 + len(tensor) // 256] for tensor in trained.inputs]
    with torch.no_grad():
        outputs = trained.network(*inputs)
    session = onnxruntime.InferenceSession(network, providers=["CPUExecutionProvider"])
    served = session.run(
        None, {given.name: tensor.numpy() for given, tensor in zip(session.get_inputs(), inputs, strict=True)}
    )
    pairs = zip([outputs] if isinstance(outputs, Tensor) else outputs, served, strict=True)
    errors = [((ours - torch.tensor(theirs)).abs() / (1 + ours.abs())).max() for ours, theirs in pairs]
    return torch.stack(errors).max().nan_to_num(1).item()
