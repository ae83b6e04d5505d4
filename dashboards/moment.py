"""The panels that show one moment of a clip, for the live page and for an incident."""

from collections.abc import Callable

import polars as pl

from . import charts
from .charts import BLUE, GREY, ORANGE, Spec, number
from .queries import clips
from .queries.clips import Clip

Panel = tuple[str, pl.DataFrame, Spec]

_SIDE = 245
_PARTS = {"Robot": BLUE, "Person": ORANGE, "In 0.5 s": "#f6ad55"}
_VIEWS = {
    "above": "From above; the robot's slot is filled",
    "side": "From the side; rings show the forecast's doubt",
}


def scenes(clip: Clip, time_ns: int) -> list[Panel]:
    return [(title, clips.scene(clip, time_ns, view), _scene(clip, view)) for view, title in _VIEWS.items()]


def traces(
    clip: Clip, zero_ns: int, seconds: tuple[float, float], axis: str, finish: Callable[[Spec], Spec] = dict
) -> dict[str, Panel]:
    def panel(
        name: str, title: str, y: Spec, series: list[str], limits: dict[str, float] | None = None
    ) -> tuple[str, Panel]:
        chart = charts.lines(number("at_s", axis, seconds), y, charts.in_turn(series, grey="Inclinometer"))
        return name, (
            title,
            clips.trace(clip, name, zero_ns, seconds),
            finish(charts.marked(chart, "y", limits or {})),
        )

    limits_m = clips.gap_limits_m(clip.cell)
    return dict(
        [
            panel(
                "slots",
                "Which slot is a hand heading for?",
                number("value", "Probability (%)", (0, 100)),
                clips.slot_names(clip),
            ),
            panel(
                "gap",
                "Separation against its limits",
                number(
                    "value", "Arm to person (m)", (0, 1.5 * max(limits_m.values(), default=1)), clamp=True
                ),
                ["Distance"],
                limits_m,
            ),
            panel("speed", "Commanded speed", number("value", "Of top speed (%)", (0, 100)), ["Commanded"]),
            panel(
                "tilt",
                "Table tilt, during a carry",
                number("value", "Tilt (°)", (-12, 12), clamp=True),
                ["Camera", "Inclinometer"],
            ),
            panel(
                "contact",
                "Does the arm feel a touch?",
                number("value", "Contact score (1 = threshold)", (0, 4), clamp=True),
                ["Score"],
                {"holds above, except in a carry": 1},
            ),
        ]
    )


def draw(panels: list[Panel]) -> None:
    for title, rows, spec in panels:
        charts.panel(title, rows, {"height": _SIDE + 45} | spec)


def _scene(clip: Clip, view: str) -> Spec:
    extents_m, (across, up) = clips.extents_m(clip), clips.VIEWS[view]
    place = {
        "x": number("u", f"{'xyz'[across]} (m)", extents_m[across]),
        "y": number("v", f"{'xyz'[up]} (m)", extents_m[up], reverse=view == "above"),
    }
    path = {
        "detail": {"field": "line", "type": "nominal"},
        "order": {"field": "order", "type": "quantitative"},
    }

    def layer(parts: list[str], mark: Spec, **encoding: Spec) -> Spec:
        only = [{"filter": {"field": "part", "oneOf": parts}}]
        return {"transform": only, "mark": mark | {"clip": True}, "encoding": place | encoding}

    ring = {
        "type": "line",
        "interpolate": "basis-closed",
        "fill": ORANGE,
        "fillOpacity": 0.03,
        "strokeWidth": 0.6,
    }
    limbs = {"type": "line", "strokeWidth": 4, "strokeCap": "round", "strokeJoin": "round"}
    colour = charts.colours(_PARTS, "part")
    layers = [
        layer(["Slot"], {"type": "square", "size": 330, "color": GREY, "opacity": 0.3}),
        layer(["Robot's slot"], {"type": "square", "size": 330, "color": BLUE, "opacity": 0.45}),
        layer(["Uncertainty"], ring | {"stroke": _PARTS["In 0.5 s"]}, **path),
        layer(list(_PARTS), limbs, color=colour, **path),
        layer(["Robot"], {"type": "circle", "size": 50, "color": "#1a365d", "opacity": 1}),
        layer(["Marker"], {"type": "circle", "size": 70, "color": "#9c4221", "opacity": 1}),
    ]
    if view == "above":
        layers.append(layer(["Slot", "Robot's slot"], {"type": "text", "limit": 70}, text={"field": "label"}))
    return {"width": _SIDE, "height": _SIDE, "autosize": "pad", "layer": layers}
