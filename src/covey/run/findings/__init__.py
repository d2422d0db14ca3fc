"""Signs that a run is going wrong, in plain words. The same rules serve a live run and a finished one."""

from covey.run.findings.evidence import Finding, RunSettings
from covey.run.findings.held_out import likeliest_cause
from covey.run.findings.watch import Watch

__all__ = ["Finding", "RunSettings", "Watch", "likeliest_cause"]
