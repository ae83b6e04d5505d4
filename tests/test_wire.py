import json
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from helpers import T0, joints
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cobotstream.cell import wire
from cobotstream.cell.errors import CellError
from cobotstream.cell.records import Skeleton

MARKERS = {"type": "markers", "cell": "a", "origin": "live", "time_ns": [T0 + 1], "points_m": [[[1, 2, 3]]]}


@st.composite
def skeletons(draw):
    samples, people = draw(st.integers(1, 4)), draw(st.integers(0, 2))
    times = draw(st.lists(st.integers(0, 2**62), min_size=samples, max_size=samples))
    values = st.floats(width=32, allow_infinity=False)
    points_m = draw(arrays(np.float32, (samples, people, 7, 3), elements=values))
    return Skeleton(
        cell="a", origin="live", episode=draw(st.text(max_size=9)), time_ns=sorted(times), points_m=points_m
    )


@given(skeletons(), st.sampled_from([wire.encode, wire.encode_json]))
def test_a_record_comes_back_exactly_from_either_form(record, encode):
    back = wire.decode("skeleton", encode(record))

    assert back.time_ns.tolist() == record.time_ns.tolist()
    assert back.episode == record.episode
    np.testing.assert_array_equal(back.points_m, record.points_m, strict=True)


@given(
    st.sampled_from([wire.encode, wire.encode_json]),
    st.lists(st.tuples(st.integers(0), st.integers(0, 255)), max_size=4),
)
def test_damaged_bytes_give_a_sound_record_or_a_cell_error(encode, edits):
    payload = bytearray(encode(joints(T0)))
    for at, byte in edits:
        payload[at % len(payload)] = byte
    with suppress(CellError):
        record = wire.decode("joints", bytes(payload))
        assert record.position_rad.shape == record.effort_nm.shape == (len(record.time_ns), 7)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"points_m": [[[1, 2]]]}, r"points_m has shape \(1, 1, 2\)"),
        ({"points_m": [[[1, 2, 3], [1]]]}, "rows of equal length"),
        ({"points_m": [[["1", 2, 3]]]}, "numbers or null"),
        ({"time_ns": [1.5e18]}, "integer nanoseconds"),
        ({"time_ns": [2**70]}, "Not a valid markers record"),
        ({"time_ns": [2, 1], "points_m": [[], []]}, "backwards"),
        ({"time_ns": list(range(2001))}, "1 to 2000"),
        ({"cell": "../etc"}, "cell id"),
        ({"v": 2}, "format version 2"),
        ({"origin": "real"}, "origin"),
        ({"worker_name": "x"}, "unknown field"),
        ({"type": "joints"}, "type"),
    ],
)
def test_a_misshapen_record_names_its_fault(change, cause):
    with pytest.raises(CellError, match=cause):
        wire.decode("markers", json.dumps(MARKERS | change).encode())


@pytest.mark.parametrize(
    "payload",
    [
        None,
        b"",
        b" " * 2_000_000,
        b'{"points_m":' + b"[" * 100_000,
        json.dumps(MARKERS).replace("[[[1, 2, 3]]]", "[" * 90 + "]" * 90).encode(),
        msgspec.msgpack.encode(MARKERS | {"points_m": {"dtype": "O", "shape": [1], "data": b"12345678"}}),
        msgspec.msgpack.encode(MARKERS | {"points_m": {"dtype": "<f4", "shape": [10**9, 3], "data": b""}}),
    ],
    ids=range(7),
)
def test_empty_huge_and_deep_messages_are_refused(payload):
    with pytest.raises(CellError):
        wire.decode("markers", payload)


def test_settings_that_the_archive_could_not_store_are_refused():
    settings = {
        "type": "settings",
        "cell": "a",
        "origin": "live",
        "time_ns": 1,
        "cell_file": {"a": {None: 1}},
    }
    with pytest.raises(CellError):
        wire.decode("state", msgspec.msgpack.encode(settings))
