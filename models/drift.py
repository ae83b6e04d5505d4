"""Telling a sustained fall in accuracy from a bad moment, by a bounded CUSUM over a version's scores in one cell."""

from dataclasses import dataclass, replace

from .measures import Measure

LEARNING, LEARNED = 12, 60
"""A version's first scores set its usual error. Later ones refine it, and then it stays, so slow decay shows too."""
RISE = 0.5
"""Scores count as worse beyond this share above the usual error, or the measure's least rise if that is more."""
ALERT_AT, MOST_EVIDENCE = 8, 10
"""No score adds or takes more than 1, so it takes eight bad ones to raise an alert and ten good ones to end it."""


@dataclass(frozen=True)
class Drift:
    usual_count: int = 0
    usual_error: float = 0.0
    usual_naive_error: float = 0.0
    evidence: float = 0.0
    worse_since_ns: int | None = None
    alert: bool = False

    def after(self, measure: Measure, time_ns: int, error: float, naive_error: float | None) -> "Drift":
        """The state once the next score is in."""
        if self.usual_count < LEARNING:
            return self._learn(error, naive_error)
        usual = self.usual_error
        if measure.follows_naive and naive_error and self.usual_naive_error:
            usual *= max(naive_error / self.usual_naive_error, 1)
        margin = max(RISE * usual, measure.least_rise)
        step = min(max((error - usual - margin) / (margin / 2), -1), 1)
        evidence = min(max(self.evidence + step, 0), MOST_EVIDENCE)
        is_learning = self.usual_count < LEARNED and self.evidence < 2 and not self.alert
        return replace(
            self._learn(error, naive_error) if is_learning else self,
            evidence=evidence,
            worse_since_ns=(self.worse_since_ns or time_ns) if evidence else None,
            alert=evidence >= ALERT_AT or (self.alert and evidence > 0),
        )

    def _learn(self, error: float, naive_error: float | None) -> "Drift":
        count = self.usual_count + 1
        return replace(
            self,
            usual_count=count,
            usual_error=self.usual_error + (error - self.usual_error) / count,
            usual_naive_error=self.usual_naive_error + ((naive_error or 0) - self.usual_naive_error) / count,
        )
