"""What the GPUs and the host did while an attempt ran, and whether that disturbed its measurement."""

from benchfleet_agent.telemetry.recorder import Observed, Recorder

__all__ = ["Observed", "Recorder"]
