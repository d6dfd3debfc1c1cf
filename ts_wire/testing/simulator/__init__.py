"""Simulated engines: the server on real sockets, with a toy model and faults on demand."""
