"""Requests to replay: read from trace files, or generated."""

from ucm.planner.traces.reader import read_trace
from ucm.planner.traces.trace import Trace
from ucm.planner.traces.workloads import WORKLOADS, generate

__all__ = ["WORKLOADS", "Trace", "generate", "read_trace"]
