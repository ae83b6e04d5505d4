"""An episode as an MCAP file that Foxglove and Rerun open: points and pictures to look at, and every table to plot."""

from collections.abc import Iterator
from heapq import merge
from pathlib import Path
from typing import Any

import foxglove
import numpy as np
import polars as pl
from foxglove import messages
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from ..cell.geometry import ArmGeometry
from ..storage.episodes import Episode
from ..storage.spans import usual_arm
from ..storage.tables import HAND_COLUMNS, SKELETON_COLUMNS

FRAME = "cell"
ARM_EVERY_NS = 20_000_000

Timed = Iterator[tuple[int, foxglove.Channel, bytes]]
_FIELD: Any = descriptor_pb2.FieldDescriptorProto
_TYPES = {
    pl.Float32: _FIELD.TYPE_FLOAT,
    pl.Float64: _FIELD.TYPE_DOUBLE,
    pl.Boolean: _FIELD.TYPE_BOOL,
    pl.String: _FIELD.TYPE_STRING,
}


def write_mcap(episode: Episode, path: Path) -> None:
    context, cell, start_ns = foxglove.Context(), episode.cell_file, episode.info["start_ns"]

    def shown(topic: str, timed: Iterator[tuple[int, Any]]) -> Timed:
        channel = None
        for time_ns, message in timed:
            schema = message.get_schema()
            channel = channel or foxglove.Channel(
                topic, schema=schema, message_encoding="protobuf", context=context
            )
            yield time_ns, channel, message.encode()

    frames = (
        (
            time_ns,
            messages.CompressedImage(timestamp=_stamp(time_ns), frame_id="camera", data=jpeg, format="jpeg"),
        )
        for time_ns, jpeg in episode["camera"]["time_ns", "jpeg"].iter_rows()
    )
    forecasts = episode["motion_predictions"].filter(horizon_ms=500)
    streams = [
        shown("/tf", iter([(start_ns, _root(start_ns))])),
        shown(
            "/scene/slots",
            iter([(start_ns, _cloud(start_ns, [*cell.slots.values()]))] if cell and cell.slots else []),
        ),
        shown("/scene/hands", _clouds(episode["markers"], HAND_COLUMNS)),
        shown("/scene/people", _clouds(episode["skeleton"], SKELETON_COLUMNS)),
        shown("/scene/people_in_500_ms", _clouds(forecasts, SKELETON_COLUMNS)),
        shown("/scene/arm", _arm(episode)),
        shown("/camera", frames),
        shown("/reasons", _reasons(episode["commands"])),
        *(
            _rows(table, rows, context)
            for table, rows in episode.tables.items()
            if table != "camera" and len(rows)
        ),
    ]
    with foxglove.open_mcap(path, context=context) as writer:
        writer.write_metadata(
            "episode", {name: str(value) for name, value in episode.info.items() if value is not None}
        )
        for time_ns, channel, payload in merge(*streams, key=lambda timed: timed[0]):
            channel.log(payload, log_time=time_ns)


def _rows(table: str, rows: pl.DataFrame, context: foxglove.Context) -> Timed:
    """A message a row, under a protobuf schema made from the table's columns. A null is a field left unset."""
    rows, name = rows.drop("cell", "origin"), table.title().replace("_", "")
    file: Any = descriptor_pb2.FileDescriptorProto(name=f"cobotstream/{table}.proto", package="cobotstream")
    described = file.message_type.add(name=name)
    for number, (column, kind) in enumerate(rows.schema.items(), 1):
        label = _FIELD.LABEL_REPEATED if isinstance(kind, pl.List) else _FIELD.LABEL_OPTIONAL
        item = (kind.inner if isinstance(kind, pl.List) else kind).base_type()
        described.field.add(name=column, number=number, label=label, type=_TYPES.get(item, _FIELD.TYPE_INT64))
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    message = message_factory.GetMessageClass(pool.FindMessageTypeByName(f"cobotstream.{name}"))
    data = descriptor_pb2.FileDescriptorSet(file=[file]).SerializeToString()
    schema = foxglove.Schema(name=f"cobotstream.{name}", encoding="protobuf", data=data)
    channel = foxglove.Channel(f"/{table}", schema=schema, message_encoding="protobuf", context=context)
    for row in rows.iter_rows(named=True):
        yield row["time_ns"], channel, message(**row).SerializeToString()


def _clouds(rows: pl.DataFrame, columns: list[str]) -> Iterator[tuple[int, Any]]:
    times_ns, firsts = np.unique(rows["time_ns"].to_numpy(), return_index=True)
    for time_ns, points_m in zip(
        times_ns.tolist(), np.split(rows.select(columns).to_numpy(), firsts[1:]), strict=False
    ):
        yield time_ns, _cloud(time_ns, points_m)


def _arm(episode: Episode) -> Iterator[tuple[int, Any]]:
    """Points along each link, so that the arm reads as a line in any viewer."""
    if not (episode.cell_file and episode.cell_file.arm):
        return
    geometry = ArmGeometry(episode.cell_file.arm)
    poses = usual_arm(episode["joints"]).select("time_ns", pl.col(r"^position_\d+$")).drop_nulls()
    if poses.width == 1 + geometry.joints:
        for time_ns, *position_rad in poses.filter(
            (pl.col("time_ns") // ARM_EVERY_NS).is_first_distinct()
        ).rows():
            points_m = geometry.points_m(np.array(position_rad))
            yield time_ns, _cloud(time_ns, np.linspace(points_m[:-1], points_m[1:], 8))


def _reasons(commands: pl.DataFrame) -> Iterator[tuple[int, Any]]:
    changes = commands.filter(pl.struct("cause", "slot", "move_id").rle_id().is_first_distinct())
    for time_ns, hold, cause, reason in changes["time_ns", "hold", "cause", "reason"].rows():
        level = messages.LogLevel.Warning if hold else messages.LogLevel.Info
        yield time_ns, messages.Log(timestamp=_stamp(time_ns), level=level, message=reason, name=cause)


def _cloud(time_ns: int, points_m: Any) -> Any:
    points = np.asarray(points_m, "<f4").reshape(-1, 3)
    kind = messages.PackedElementFieldNumericType.Float32
    return messages.PointCloud(
        timestamp=_stamp(time_ns),
        frame_id=FRAME,
        pose=messages.Pose(position=messages.Vector3(), orientation=messages.Quaternion(w=1)),
        point_stride=12,
        fields=[
            messages.PackedElementField(name=axis, offset=4 * at, type=kind) for at, axis in enumerate("xyz")
        ],
        data=points[np.all(np.isfinite(points), axis=1)].tobytes(),
    )


def _root(time_ns: int) -> Any:
    return messages.FrameTransform(
        timestamp=_stamp(time_ns),
        parent_frame_id="world",
        child_frame_id=FRAME,
        translation=messages.Vector3(),
        rotation=messages.Quaternion(w=1),
    )


def _stamp(time_ns: int) -> Any:
    return messages.Timestamp(*divmod(time_ns, 10**9))
