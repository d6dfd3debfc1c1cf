"""From packets to TCP streams to messages."""
