"""The rulebook: what an engine does, with no sockets, clock or model.

`requests` says what an engine cannot take, `states` how control operations change it, and `rows`
what must hold of a request's output. A server obeys these, the client and the inspector hold
traffic against them, and `ts-wire check` tests a live engine with them.
"""
