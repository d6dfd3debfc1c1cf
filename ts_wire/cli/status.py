"""Exit statuses, shared by every command."""

FINE = 0
FAULTS = 1
WRONG_USAGE = 2
INTERRUPTED = 130


class UsageError(Exception):
    """Wrong usage or an unreadable file. The text is printed, and the status is 2."""
