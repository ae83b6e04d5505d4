"""What the four models have in common when they serve."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import onnxruntime

from ..cell.cellfile import Cell
from ..cell.errors import CellError
from ..cell.records import Prediction
from ..storage.modelstore import StoredModel
from .windows import Windows, WindowSpec

Columns = dict[str, Any]
"""Arrays of equal length, by name."""

_MAX_BATCH = 256


class Predictor(ABC):
    """One version of one model. It keeps no state, so every cell that uses the version shares it."""

    name: ClassVar[str]
    stream: ClassVar[str]
    window: WindowSpec

    def __init__(self, stored: StoredModel) -> None:
        self.version, self.variant = stored.version, stored.manifest.variant
        self.settings = stored.manifest.settings
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        try:
            self._session = onnxruntime.InferenceSession(stored.network, options, ["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise CellError(
                f"ONNX Runtime cannot load version {self.version} of {self.name}: {error}"
            ) from error
        inputs = self._session.get_inputs()
        self._shapes = {given.name: (-1, *given.shape[1:]) for given in inputs}
        self.call_ms()  # the first call is slow

    def call_ms(self, rows: int = 1) -> float:
        """The CPU time of one call of the network."""
        inputs, started = (
            [np.zeros((rows, *shape[1:])) for shape in self._shapes.values()],
            time.thread_time(),
        )
        self.run(*inputs)
        return 1000 * (time.thread_time() - started)

    def run(self, *inputs: np.ndarray) -> list[Any]:
        """The network's outputs."""
        named = zip(self._shapes.items(), inputs, strict=True)
        feed = {name: np.asarray(rows, np.float32).reshape(shape) for (name, shape), rows in named}
        parts: list[Any] = [
            self._session.run(None, {name: rows[at : at + _MAX_BATCH] for name, rows in feed.items()})
            for at in range(0, len(inputs[0]), _MAX_BATCH)
        ]
        return (
            parts[0] if len(parts) == 1 else [np.concatenate(output) for output in zip(*parts, strict=True)]
        )

    @classmethod
    def stream_in(cls, cell: Cell) -> str:
        """The stream that the model follows in this cell."""
        return cls.stream

    def reads_like(self, other: "Predictor") -> bool:
        """Whether the two take the same readings from a record."""
        return type(self) is type(other) and all(
            self.settings.get(name) == other.settings.get(name) for name in ("wrist", "joints")
        )

    def require_fit(self, cell: Cell) -> None:  # noqa: B027
        """Raise if this version cannot serve that cell."""

    @abstractmethod
    def readings(self, record: Any) -> list[np.ndarray]:
        """A record's values as `(samples, width)`, for each source in it that the model follows."""

    @abstractmethod
    def predict(self, windows: Windows) -> Columns:
        """Arrays with a row for each window, from any number of cells."""

    @abstractmethod
    def record(self, columns: Columns, cell: Cell, source: int, header: dict[str, Any]) -> Prediction:
        """One source's rows as a record."""
