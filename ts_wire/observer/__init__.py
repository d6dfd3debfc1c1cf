"""Follows the engines, requests and calls of one frontend, and finds their faults. No I/O."""
