"""Tensors as bytes with a dtype and a shape. NumPy and torch are imported only when asked for."""
