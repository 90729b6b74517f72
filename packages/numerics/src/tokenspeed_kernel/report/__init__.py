"""Benchmark results as one self-contained HTML page."""

from tokenspeed_kernel.report.breakdown import Breakdown, breakdowns
from tokenspeed_kernel.report.page import render_report, write_report

__all__ = ["Breakdown", "breakdowns", "render_report", "write_report"]
