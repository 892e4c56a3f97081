"""The benchmark's cases, a file per family. Every `@operator` in this package is found on its own.

A builder runs with the case's device as PyTorch's default. Its byte counts leave out parameters and tables.
"""
