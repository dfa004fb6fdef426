"""Stands in for spatial_correlation_sampler, in any floating-point type and for any strides."""

from chanwise.compat.spatial_correlation_sampler.spatial_correlation_sampler import (
    SpatialCorrelationSampler,
    spatial_correlation_sample,
)

__all__ = ["SpatialCorrelationSampler", "spatial_correlation_sample"]
