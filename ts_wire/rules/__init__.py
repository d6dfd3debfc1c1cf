"""The rulebook: what an engine does, with no sockets, clock or model.

`requests` says what an engine cannot take, `states` how calls change it, `rows` what must hold
of a request's output, and `weights` when two loads give the same weights. A server obeys these, and
the client and the observer hold traffic against them.
"""
