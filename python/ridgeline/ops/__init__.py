"""The operators, one file for each family. `ridgeline` exports what a family lists in `__all__`."""
