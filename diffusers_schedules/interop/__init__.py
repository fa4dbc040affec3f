"""The diffusers classes, config import and export, and sampling loops of our own."""
