"""Solver steps, sampling grids and error control. Nothing here sees a model."""
