"""The settings of the runs on a page."""

from collections.abc import Sequence

from covey.config.comparing import dotted_items, format_setting
from covey.redaction import redact_settings
from covey.reporting.components import ReportSection, ReportTable
from covey.reporting.logs import RunLog, distinct
from covey.utils.text import shorten_distinctly

_WIDTH = 400


def settings_section(logs: Sequence[RunLog]) -> ReportSection:
    settings = [_settings_of(log) for log in logs]
    rows = [[key, *(own.get(key, "–") for own in settings)] for key in distinct(k for own in settings for k in own)]
    differing = [[key, *shown_settings(values)] for key, *values in rows if len(set(values)) > 1]
    shared = [[key, *shown_settings(values[:1])] for key, *values in rows if len(set(values)) == 1]
    tables = [
        ReportTable(title="Where the runs differ", columns=["setting", *(log.name for log in logs)], rows=differing),
        ReportTable(title="In every run" if len(logs) > 1 else "", columns=["setting", "value"], rows=shared),
    ]
    return ReportSection("Settings", [table for table in tables if table.rows], folded=True)


def shown_settings(values: Sequence[str]) -> list[str]:
    """One setting's values, shortened to fit a table."""
    return shorten_distinctly(values, _WIDTH)


def _settings_of(log: RunLog) -> dict[str, str]:
    machine = {key: log.info.get(key, {}) for key in ("versions", "hardware")}
    return {key: format_setting(value) for key, value in dotted_items(redact_settings(log.config) | machine)}
