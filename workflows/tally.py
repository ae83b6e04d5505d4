"""What simulated cells sent, and how long each position of a person took to come back as a command."""

import time
from collections import Counter, defaultdict, deque

import numpy as np

from ..cell.records import RAW_STREAMS, Block, Command, Markers, Record, Skeleton

_KEPT_LATENCIES = 500_000
_KEPT_WAITING = 10_000


class Tally:
    """Latency runs from publishing a sample to receiving the first command that reflects it."""

    def __init__(self) -> None:
        self.sent = Counter(dict.fromkeys(RAW_STREAMS, 0))
        self.latencies_ms: deque[float] = deque(maxlen=_KEPT_LATENCIES)
        self._waiting: dict[tuple[str, str], deque[tuple[int, float]]] = defaultdict(
            lambda: deque(maxlen=_KEPT_WAITING)
        )

    def publishing(self, record: Record) -> None:
        if isinstance(record, Block):
            self.sent[record.topic] += len(record.time_ns)
        if isinstance(record, Markers | Skeleton) and not np.isnan(record.points_m).all():
            self._waiting[record.cell, record.topic].append((int(record.time_ns[-1]), time.perf_counter()))

    def received(self, command: Command) -> None:
        now = time.perf_counter()
        for stream, reflected_ns in (("markers", command.markers_ns), ("skeleton", command.skeleton_ns)):
            waiting = self._waiting[command.cell, stream]
            while waiting and reflected_ns and waiting[0][0] <= reflected_ns:
                self.latencies_ms.append(1000 * (now - waiting.popleft()[1]))

    def latency_ms(self) -> dict[str, float | None]:
        measured = np.array(self.latencies_ms)
        return {
            f"p{p}": round(float(np.percentile(measured, p)), 2) if len(measured) else None for p in (50, 99)
        }
