"""Drives simulated cells: in real time through Kafka, or in one process at any pace."""

import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial

from ..cell.records import Command, Message, to_ns
from ..devices.simulator.cell import SimulatedCell, example_cell
from ..models.catalog import load_predictor
from ..storage.archive import Ledger
from ..storage.home import Home
from ..storage.promotions import Promotions
from ..storage.sql import query_rows
from ..streams.archiver import FLUSH_EVERY_S
from ..streams.connection import OwnVersions, Publisher, Subscriber, register, registration
from ..streams.pipeline import TICK_NS, Pipeline
from .tally import Tally

Watch = Callable[[list[SimulatedCell], float], bool]
"""Sees the cells after each step, with the seconds gone by, and says whether to go on."""


def simulate_through_kafka(
    broker: str,
    count: int,
    versions: Mapping[str, str | None],
    seed: int,
    tally: Tally,
    watch: Watch,
    own: OwnVersions | None = None,
) -> None:
    """The cells share one clock, one producer and one consumer."""
    files = [example_cell(number + 1) for number in range(count)]
    with closing(Publisher(broker)) as publisher:
        register(publisher, files, "simulated", versions, own)
        with closing(Subscriber(broker, "commands", [file.id for file in files])) as commands:
            # Building the cells takes a moment, and must not make their first samples late.
            start_ns = time.time_ns() + 500_000_000 + count * 30_000_000
            cells = {file.id: SimulatedCell(file, seed + at, start_ns) for at, file in enumerate(files)}
            gc.freeze()
            run_in_real_time(cells, start_ns, publisher, commands, tally, watch)


def run_in_real_time(
    by_id: dict[str, SimulatedCell],
    start_ns: int,
    publisher: Publisher,
    commands: Subscriber,
    tally: Tally,
    watch: Watch,
) -> None:
    cells, done, offset_ns = list(by_id.values()), threading.Event(), time.time_ns() - time.monotonic_ns()

    def listen() -> None:
        while not done.is_set():
            for command in commands.poll(0.1):
                if by_id[command.cell].gate.offer(command, time.time_ns(), time.monotonic_ns() + offset_ns):
                    tally.received(command)

    sys.setswitchinterval(0.0005)  # or the physics could keep the network threads waiting for 5 ms
    listener = threading.Thread(target=listen, name="commands")
    listener.start()
    try:
        while watch(cells, ((now_ns := min(cell.next_ns for cell in cells)) - start_ns) / 1e9):
            time.sleep(max(now_ns - time.monotonic_ns() - offset_ns, 0) / 1e9)
            for record in [record for cell in cells for record in cell.advance(now_ns)]:
                tally.publishing(record)
                publisher.send(record)
    finally:
        done.set()
        listener.join()


def simulate_in_process(
    home: Home,
    count: int,
    versions: Mapping[str, str | None],
    seed: int,
    tally: Tally,
    watch: Watch,
    start_ns: int,
    own: OwnVersions | None = None,
) -> None:
    """The same pipeline and the same archive, on the simulator's clock.

    That clock never runs ahead of the real one: start it in the past, and it runs as fast as it can.
    """
    cells = [SimulatedCell(example_cell(number + 1), seed + number, start_ns) for number in range(count)]
    pipeline, ledger = Pipeline(partial(load_predictor, home)), Ledger(home.archive, "in-process")
    unarchived: list[Message] = []

    def archive() -> None:
        while not ledger.commit(unarchived, offset := ledger.read().next_offset, offset + len(unarchived)):
            pass  # another simulation in this home committed meanwhile
        unarchived.clear()

    archive_at = time.monotonic() + FLUSH_EVERY_S
    for next_ns, messages in closed_loop(pipeline, cells, versions, tally, start_ns, own):
        unarchived += messages
        if not watch(cells, (next_ns - start_ns) / 1e9):
            unarchived += pipeline.flush(next_ns)
            break
        if time.monotonic() >= archive_at:
            archive_at = time.monotonic() + FLUSH_EVERY_S
            archive()
        if (early_ns := next_ns - time.time_ns()) > 0:
            time.sleep(early_ns / 1e9)
    archive()


def closed_loop(
    pipeline: Pipeline,
    cells: list[SimulatedCell],
    versions: Mapping[str, str | None],
    tally: Tally,
    start_ns: int,
    own: OwnVersions | None = None,
) -> Iterator[tuple[int, list[Message]]]:
    """Before each step, its time and the messages of the step before. Commands arrive the moment that they are made."""
    gates, messages, now_ns, tick_ns = {cell.cell.id: cell.gate for cell in cells}, [], start_ns, start_ns
    inputs = [
        record for cell in cells for record in registration(cell.cell, "simulated", versions, start_ns, own)
    ]
    while True:
        yield now_ns, messages
        inputs += [record for cell in cells for record in cell.advance(now_ns)]
        for record in inputs:
            tally.publishing(record)
        messages, inputs = [(record.topic, record) for record in inputs], []
        messages += pipeline.process(messages, now_ns)
        if now_ns >= tick_ns:
            tick_ns += TICK_NS
            messages += pipeline.tick(now_ns)
        for _, record in messages:
            if isinstance(record, Command) and gates[record.cell].offer(record, now_ns, now_ns):
                tally.received(record)
        now_ns = min(tick_ns, *(cell.next_ns for cell in cells))


def own_versions(home: Home, count: int, chosen: Mapping[str, str | None]) -> OwnVersions:
    """What has been promoted in each simulated cell, unless another version is chosen for this run."""
    ids = [example_cell(number + 1).id for number in range(count)]
    return {cell: {**Promotions(home, cell, "simulated").promoted(), **chosen} for cell in ids}


def changing(watch: Watch, at_s: float | None) -> Watch:
    """The same watch, which also moves the cells' slots and changes their payloads at that time."""

    def changing_watch(cells: list[SimulatedCell], elapsed_s: float) -> bool:
        nonlocal at_s
        if at_s is not None and elapsed_s >= at_s:
            at_s = None
            for cell in cells:
                cell.change()
        return watch(cells, elapsed_s)

    return changing_watch


def start_of_offline_run(home: Home, seconds: float) -> int:
    """A start from which the run ends before now, and before any simulated run already archived."""
    rows = query_rows(home.archive, "SELECT min(time_ns) AS first_ns FROM state WHERE origin = 'simulated'")
    return (rows[0]["first_ns"] or time.time_ns()) - to_ns(seconds + 1)
