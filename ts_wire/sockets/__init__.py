"""The ZMQ sockets and addresses that the client, the server and the tap share."""
