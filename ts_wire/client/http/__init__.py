"""The HTTP link: control of engines whose sockets belong to their frontend or to a gateway."""

# The routes that stand for no control request.
ABORT_ROUTE = "abort_request"
VERSION_ROUTE = "get_weight_version"
# How many of its failures an error's text spells out.
WORKERS_NAMED = 8
