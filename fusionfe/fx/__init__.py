"""Runs traced graphs as definitions, for the prims executor, the `torch.compile` backend and autodiff."""
