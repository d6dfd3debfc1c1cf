"""The sockets and the I/O thread that drive a session on the two ZMQ links."""
