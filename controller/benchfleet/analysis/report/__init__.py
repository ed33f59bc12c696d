"""The HTML report: one file with no scripts, which loads nothing."""

from benchfleet.analysis.report.page import render_report

__all__ = ["render_report"]
