"""Real clients and engines on a faulty network, held to a few rules. See docs/faults.md.

A cell is one client and its engines, each on a host of its own (`network`). The client runs the
`workload` and writes down how every operation ended. The `nemesis` strikes one fault at a time
and waits for the cell to recover. Afterwards the `checker` reads the `history`.

Only released names of ts_wire are used, so that any release can be put on trial.
"""
