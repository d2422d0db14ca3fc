"""Run untrusted Python under limits. Knows nothing of grading."""

from covey.rewards.sandbox.process import Sandbox, SandboxError, SandboxResult

__all__ = ["Sandbox", "SandboxError", "SandboxResult"]
