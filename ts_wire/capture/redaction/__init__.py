"""Removes what is private from a capture, and keeps what its findings and timings rest on."""
