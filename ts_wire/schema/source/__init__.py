"""Reads msgspec declarations from an engine's syntax trees. Nothing is imported or run."""
