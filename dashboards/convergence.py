"""Convergence: is it learning?"""

import time

import streamlit as st

from ..cell.times import local_time
from ..storage.home import Home
from ..storage.modelstore import MODELS, Manifest, load_model, versions
from . import charts, frame
from .charts import named, number
from .queries import cells, learning

_STEPS = {"episode": "Episode on the simulated table", "sweep": "Sweep of replay over the cell's own moves"}


def page() -> None:
    home, row = Home.at(), frame.heading("Is it learning?")
    if not any(versions(home, model) for model in MODELS):
        frame.wait_for(
            lambda: any(versions(home, model) for model in MODELS),
            "No model is stored yet. Run `cobotstream demo`, or let a cell work and run `cobotstream retrain MODEL`.",
        )
    stored = [model for model in MODELS if versions(home, model)]
    model = row.segmented_control(
        "Model", stored, default=stored[-1], format_func=str.capitalize, required=True
    )
    version = row.selectbox("Version", versions(home, model)[::-1], width=130)
    _learning(home, model, version)


@frame.refreshing(15)
def _learning(home: Home, model: str, version: str) -> None:
    manifest = load_model(home, model, version).manifest
    with st.container():
        frame.warn_of_broker()
        when = f"{local_time(manifest.trained_ns)} ({cells.age(manifest.trained_ns, time.time_ns())})"
        st.caption(frame.plain(f"Trained at {when}. Data: {manifest.data}."))
    tried = learning.gate_trials(home, model)
    none_tried = (
        f"No candidate has been tried against a serving version. `cobotstream retrain {model}` makes one."
    )
    with st.container(key="halves"):
        curve = learning.training_curve(manifest)
        loss = number("value", "Loss (no unit)", zero=False)
        chart = charts.lines(
            number("step", "Training step"), loss, charts.in_turn(curve["series"].to_list()), points=True
        )
        charts.panel("Did training settle?", curve, chart)
        ratios = learning.against_serving(tried)
        colour = charts.in_turn(ratios["series"].to_list()) | {"legend": {}}
        chart = charts.bars(
            named("figure"),
            number("value", "Error, as a share of the serving version's (%); under 100 is better"),
            colour,
        )
        charts.panel(
            "Do candidates beat the serving version?",
            ratios,
            charts.marked(chart, "x", {"": 100}, charts.GREY),
            none_tried,
        )
        if model == "balance":
            _q_learning(manifest)
    st.markdown("**Candidates at the gate**")
    frame.table(learning.candidates_table(tried), "None yet.")
    st.markdown("**Promotions and rollbacks**")
    frame.table(learning.promotions_table(home, model), "None yet. Each cell runs what it started with.")


def _q_learning(manifest: Manifest) -> None:
    for step, curve in learning.q_curves(manifest).items():
        total = number("value", "Sum of Q (°)", zero=False)
        chart = charts.lines(number("step", _STEPS[step]), total, charts.in_turn(["Sum of Q"]))
        charts.panel(f"The sum of Q, by {step}", learning.sum_of_q(curve), chart | {"height": 280})
        rows, order = learning.policy_by_step(manifest, curve)
        turn = number("turn", "Turn (°)", scheme="blueorange", domainMid=0) | {
            "legend": {"orient": "right", "title": "Turn (°)"}
        }
        del turn["axis"]
        encoding = {
            "x": number("start", _STEPS[step], nice=False),
            "x2": {"field": "end"},
            "y": named("tilt", "Tilt seen", order),
            "color": turn,
            "tooltip": [{"field": "tilt", "title": "Tilt"}, {"field": "turn", "title": "Turn (°)"}],
        }
        charts.panel(f"The policy, by {step}", rows, {"mark": "rect", "encoding": encoding, "height": 280})
    sides = named("alpha", "Learning rate α"), named("gamma", "Discount γ")
    for title, field, form in (
        ("Episodes until the sum of Q settles", "episodes_to_settle", ".0f"),
        ("The final sum of Q", "sum_of_q", ".2f"),
    ):
        sweep = learning.alpha_gamma_sweep()
        chart = charts.grid(*sides, field, title, max(sweep[field]), form) | {"height": 280}
        charts.panel(f"{title}, by α and γ, on the paper's simulated table", sweep, chart)
