"""Loss weights, noise-level sampling and the training objective."""
