"""Vega-Lite charts. A chart's rows go apart from its specification, so a browser redraws it in place."""

from collections.abc import Sequence
from typing import Any

import polars as pl
import streamlit as st

Spec = dict[str, Any]

BLUE, ORANGE, GREEN, AMBER, RED, GREY = "#2b6cb0", "#dd6b20", "#38a169", "#ecc94b", "#c53030", "#a0aec0"
PALETTE = BLUE, ORANGE, GREEN, "#805ad5", "#0bc5ea", "#d53f8c", "#744210"
HEIGHT = 230
_CONFIG = {
    "axis": {
        "titleColor": "#4a5568",
        "labelColor": "#4a5568",
        "titleFontSize": 12,
        "titlePadding": 6,
        "labelLimit": 220,
    },
    "legend": {
        "orient": "top",
        "title": None,
        "labelColor": "#4a5568",
        "labelFontSize": 12,
        "offset": 4,
        "padding": 0,
    },
}


def panel(title: str, rows: pl.DataFrame, spec: Spec, empty: str | None = None) -> None:
    """With `empty`, that is said in place of a chart with no rows."""
    with st.container(border=True, gap="xsmall", height="stretch"):
        st.markdown(f"**{title}**")
        if empty and rows.is_empty():
            st.caption(empty)
        else:
            width = "content" if "width" in spec else "stretch"
            st.vega_lite_chart(rows, {"height": HEIGHT, "config": _CONFIG, **spec}, width=width)


def number(field: str, title: str | None, domain: Sequence[float] | None = None, **scale: Any) -> Spec:
    fixed = {"domain": list(domain), "nice": False} if domain else {}
    return {
        "field": field,
        "type": "quantitative",
        "title": title,
        "scale": fixed | scale,
        "axis": {"tickCount": 6},
    }


def named(field: str, title: str | None = None, order: Sequence[str] | None = None) -> Spec:
    scale = {"scale": {"domain": list(order)}} if order else {}
    return {
        "field": field,
        "type": "nominal",
        "title": title,
        "sort": None,
        "axis": {"labelAngle": 0},
        **scale,
    }


def clock(field: str) -> Spec:
    forms = {
        "seconds": "%H:%M:%S",
        "minutes": "%H:%M",
        "hours": "%H:%M",
        "date": "%d %b",
        "week": "%d %b",
        "month": "%d %b",
    }
    axis = {"format": forms, "tickCount": 6}
    return {"field": field, "type": "temporal", "title": "Local time", "scale": {"type": "utc"}, "axis": axis}


def colours(by_name: dict[str, str], field: str = "series") -> Spec:
    scale = {"domain": list(by_name), "range": list(by_name.values())}
    return {"field": field, "type": "nominal", "scale": scale, "title": None} | (
        {} if len(by_name) > 1 else {"legend": None}
    )


def in_turn(names: Sequence[str], grey: str | None = None) -> Spec:
    """A colour for each series, and grey for the one that the others are set beside."""
    others = [name for name in dict.fromkeys(names) if name != grey]
    chosen = {name: PALETTE[at % len(PALETTE)] for at, name in enumerate(others)}
    return colours(chosen | ({grey: GREY} if grey and grey in names else {}))


def lines(x: Spec, y: Spec, colour: Spec, points: bool = False) -> Spec:
    """Of `value` by `series`. Rows with a `run` make a line for each."""
    mark = {"type": "line", "clip": True, "point": points and {"size": 22}, "strokeWidth": 2}
    encoding = {"x": x, "y": y, "color": colour, "detail": {"field": "run", "type": "nominal"}}
    return {"mark": mark, "encoding": encoding | ({"tooltip": _tips(y)} if points else {})}


def bars(names: Spec, value: Spec, colour: Spec, upright: bool = False) -> Spec:
    """Side by side, for each `series`."""
    along, across = ("x", "y") if upright else ("y", "x")
    offset = {f"{along}Offset": {"field": "series", "sort": None}}
    encoding = {along: names, across: value, "color": colour, "tooltip": _tips(value), **offset}
    return {"mark": {"type": "bar", "cornerRadiusEnd": 2}, "encoding": encoding}


def marked(chart: Spec, axis: str, places: dict[str, float], colour: str = RED) -> Spec:
    """With a labelled dashed line across it at each place on that axis."""
    layers, at_edge = (
        [chart],
        {"x": 2, "dy": -6, "align": "left"} if axis == "y" else {"y": 6, "dx": 4, "align": "left"},
    )
    for label, place in places.items():
        rule = {"data": {"values": [{}]}, "encoding": {axis: {"datum": place, "type": "quantitative"}}}
        layers.append(rule | {"mark": {"type": "rule", "color": colour, "strokeDash": [4, 3]}})
        layers.append(
            rule | {"mark": {"type": "text", "color": colour, "text": label, "fontSize": 11, **at_edge}}
        )
    return {"layer": layers}


def grid(
    x: Spec, y: Spec, field: str, title: str, most: float, form: str = ".0f", labelled: bool = True
) -> Spec:
    """A heat map, from 0 to `most`."""
    shade = {
        "field": field,
        "type": "quantitative",
        "scale": {"scheme": "blues", "domain": [0, most]},
        "title": title,
    }
    value = {"field": field, "type": "quantitative", "format": form, "title": title}
    tips = [{"field": side["field"], "title": side["title"]} for side in (x, y)] + [value]
    ink = {"condition": {"test": f"datum.{field} > {0.55 * most}", "value": "white"}, "value": "#1a202c"}
    layers = [
        {
            "mark": "rect",
            "encoding": {"color": shade | ({"legend": None} if labelled else {}), "tooltip": tips},
        }
    ]
    text = {"mark": {"type": "text", "fontSize": 11}, "encoding": {"text": value, "color": ink}}
    return {"encoding": {"x": x, "y": y}, "layer": layers + [text] * labelled}


def _tips(value: Spec) -> list[Spec]:
    return [
        {"field": "series", "title": "Of"},
        {"field": value["field"], "title": value["title"], "format": ".3~r"},
    ]
