"""The protocol's structs. These declarations are the one source of every layout."""
