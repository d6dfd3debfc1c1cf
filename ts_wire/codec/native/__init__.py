"""The native back end, in Cython. `core` is missing where the package was built without it."""
