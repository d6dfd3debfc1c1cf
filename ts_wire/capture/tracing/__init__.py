"""Reads the traffic of running processes, on Linux. `attachment` is the way in."""
