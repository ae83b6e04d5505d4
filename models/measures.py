"""What is measured of each model while it serves, and how much worse is worth an alert."""

from typing import Any, NamedTuple

from ..cell.times import local_time


class Measure(NamedTuple):
    model: str
    title: str
    form: str
    least_rise: float
    """A rise smaller than this is never a fall in accuracy, however small the usual error."""
    follows_naive: bool = False
    """Whether brisker work raises the error, as it does the yardstick's."""

    def show(self, error: float | None) -> str:
        return "–" if error is None else self.form.format(error)


MEASURES = {
    "slot": Measure("reach", "wrong slots", "{:.0%}", 0.2),
    "aborted": Measure("reach", "reaches that end at no slot", "{:.0%}", 0.35),
    "position": Measure("motion", "error 500 ms ahead", "{:.0f} mm", 10, follows_naive=True),
    "angle": Measure("dynamics", "angle error 100 ms ahead", "{:.4f}°", 0.004, follows_naive=True),
    "effort": Measure("dynamics", "unexplained effort", "{:.3f} Nm", 0.05),
    "tilt_class": Measure("balance", "wrong tilt classes", "{:.1%}", 0.15),
    "tilt": Measure("balance", "tilt error", "{:.2f}°", 0.3),
    "tilt_left": Measure("balance", "tilt left by a move", "{:.2f}°", 0.7),
}


def describe_alert(alert: dict[str, Any]) -> str:
    """A row of the `alerts` view in words, with what to do about it."""
    measure = MEASURES[alert["measure"]]
    target = "levelling" if alert["measure"] == "tilt_left" else measure.model
    remedy = (
        "If the slots have moved, put their new places in the cell file."
        if alert["measure"] == "aborted"
        else f"Run `cobotstream retrain {target} --cell {alert['cell']}`."
    )
    return (
        f"{alert['cell']}, {measure.model} version {alert['version']}: {measure.title} rose from "
        f"{measure.show(alert['usual_error'])} to {measure.show(alert['error'])} "
        f"since {local_time(alert['worse_since_ns'])}. {remedy}"
    )
