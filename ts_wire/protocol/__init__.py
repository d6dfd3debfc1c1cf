"""What every role needs to speak the protocol, with no sockets and no clock."""
