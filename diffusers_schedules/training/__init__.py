"""The trainer: data, models, the loop and its checkpoints."""
