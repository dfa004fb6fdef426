"""Drop-ins for other packages, with their names and signatures. After `install()`, not even the import changes."""

from chanwise.compat._install import install

__all__ = ["install"]
