"""Distances, likelihood and plots."""
