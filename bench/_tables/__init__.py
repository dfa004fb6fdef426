"""The parts of bench/tables.py."""
