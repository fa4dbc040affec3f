"""Fitting a sampler to a model."""
