"""What bundle configs name."""

from diffoseg.workflows.calls import run

__all__ = ["run"]
