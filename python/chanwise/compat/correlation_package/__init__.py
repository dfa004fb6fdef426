"""Stands in for the correlation_package of FlowNet2."""
