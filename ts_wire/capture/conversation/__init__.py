"""Pairs calls, follows requests, and finds what went wrong."""
