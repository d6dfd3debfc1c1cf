"""Messages and findings as lines, tables and JSON."""
