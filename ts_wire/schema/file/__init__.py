"""Schema files: reading them, writing them, and those that ship with the package."""
