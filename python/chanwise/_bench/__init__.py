"""The benchmark behind `chanwise bench`."""
