"""The operators on the arrays of any library: NumPy, CuPy, or whatever has DLPack."""
