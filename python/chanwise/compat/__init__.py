"""Stand-ins for other packages, with their names and signatures: only the import changes."""
