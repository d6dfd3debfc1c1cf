"""What a client knows and waits for on the ZMQ links, with no sockets and no clock."""
