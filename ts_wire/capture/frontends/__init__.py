"""Decodes a capture's messages, and hands each to the observer of its frontend."""
