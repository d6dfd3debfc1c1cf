"""Takes the place of a frontend, to find out whether an engine keeps the rules."""
