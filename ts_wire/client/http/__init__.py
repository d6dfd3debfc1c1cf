"""The HTTP link: control of engines whose sockets belong to their frontend or to a gateway."""

# The one route that stands for no operation.
ABORT_ROUTE = "abort_request"
# How many of its failures an error's text spells out.
WORKERS_NAMED = 8
