"""Stands in for the correlation layer of mmcv, and for nothing else of it."""
