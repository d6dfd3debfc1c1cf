"""Bytes that somebody pasted as text."""
