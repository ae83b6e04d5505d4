"""The live cell: what does it see now?"""

import time

import streamlit as st

from ..storage.spans import Span
from . import frame, moment
from .queries import cells, clips
from .queries.cells import Status
from .queries.clips import Clip

REFRESH_S = 0.5


def page() -> None:
    _now(frame.choose_cell(frame.heading("What does the cell see now?")))


@frame.shared(10)
def _clip(span: Span, newest: tuple[int, ...]) -> Clip:
    return clips.live_clip(span, cells.last_sample_ns(span, time.time_ns()))


@frame.shared(0.8 * REFRESH_S)
def _view(span: Span) -> tuple[Status, int, list[moment.Panel]]:
    clip = _clip(span, clips.newest_files(span, now_ns := time.time_ns()))
    at_ns = clips.live_moment(clip, now_ns)
    traces = moment.traces(clip, at_ns, (-clips.LIVE_S, 0), "Seconds before the picture")
    panels = [*moment.scenes(clip, at_ns), *(traces[name] for name in ("slots", "gap", "speed", "tilt"))]
    return clips.status_at(clip, at_ns, frame.status(span)), at_ns, panels


@frame.refreshing(REFRESH_S)
def _now(span: Span) -> None:
    now, at_ns, panels = _view(span)
    with st.container(gap="xsmall"):
        frame.warn_of_silence(now)
        row = st.container(horizontal=True, vertical_alignment="center", height=52, border=False)
        row.container(width=80).badge(now.state, color=frame.BADGES[now.state])
        row.text(now.why, width="stretch")
        row.caption(frame.age_line(at_ns, "Picture"), width=260)
    with st.container(key="thirds"):
        moment.draw(panels)
