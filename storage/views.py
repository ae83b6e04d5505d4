"""The SQL views that rest on the archive's tables. Each may use those above it."""

from .modelstore import MODELS

_EPISODES = """
SELECT id, kind, cell, origin, time_ns, cut.start_ns, cut.end_ns, hand, point,
    CASE WHEN relabelled THEN new_label ELSE cut.label END AS label,
    CASE WHEN relabelled THEN 'correction' ELSE cut.labelled_by END AS labelled_by,
    cut.label AS original_label,
    kind = 'reach' AND (CASE WHEN relabelled THEN new_label ELSE cut.label END) IS NULL AS aborted,
    coalesce(ignored, false) AS ignored, coalesce(pinned, false) AS pinned, note
FROM cuts AS cut LEFT JOIN (
    SELECT id, bool_or(field = 'label') AS relabelled,
        arg_max_null(value, time_ns) FILTER (field = 'label') AS new_label,
        arg_max(value = 'true', time_ns) FILTER (field = 'ignored') AS ignored,
        arg_max(value = 'true', time_ns) FILTER (field = 'pinned') AS pinned,
        arg_max(note, time_ns) AS note
    FROM corrections GROUP BY id
) USING (id)"""

# An alert is open while the newest score of its measure, under whichever version, still belongs to it,
# unless the worker has since said that it runs another version or none.
_ALERTS = """
SELECT cell, origin, model, version, measure, worse_since_ns, min(time_ns) FILTER (alert) AS time_ns,
    max(time_ns) AS last_ns,
    max(time_ns) = max(newest_ns) AND NOT coalesce(
        max(said_ns) > max(time_ns) AND (max(versions) ->> model) IS DISTINCT FROM version, false) AS open,
    avg(error) AS error, arg_min(usual_error, time_ns) AS usual_error
FROM scores JOIN (
    SELECT cell, origin, measure, max(time_ns) AS newest_ns FROM scores GROUP BY ALL
) USING (cell, origin, measure) LEFT JOIN (
    SELECT cell, origin, max(time_ns) AS said_ns, arg_max(versions, time_ns) AS versions
    FROM state WHERE type = 'owner' GROUP BY ALL
) USING (cell, origin)
WHERE worse_since_ns IS NOT NULL
GROUP BY cell, origin, model, version, measure, worse_since_ns HAVING bool_or(alert)"""

DEFINITIONS = {
    "predictions": " UNION ALL ".join(
        f"SELECT cell, origin, episode, '{model}' AS model, version, time_ns FROM {model}_predictions"
        + " WHERE horizon_ms = 500" * (model == "motion")
        for model in MODELS
    ),
    "episodes": _EPISODES,
    "reaches": "SELECT * EXCLUDE (kind) FROM episodes WHERE kind = 'reach'",
    "carries": "SELECT id, cell, origin, time_ns, start_ns, end_ns, ignored, pinned, note FROM episodes "
    "WHERE kind = 'carry'",
    "incidents": "SELECT * EXCLUDE (kind, hand, point, aborted) FROM episodes WHERE kind = 'incident'",
    "alerts": _ALERTS,
}
