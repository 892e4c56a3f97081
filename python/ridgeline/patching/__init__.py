"""Puts Ridgeline's operators into an existing model. See docs/patching.md."""

from ridgeline.patching.apply import patch, unpatch
from ridgeline.patching.report import Entry, Report

__all__ = ["Entry", "Report", "patch", "unpatch"]
