"""Derivatives of any order: `differentiable`, and `create_graph=True` for compiled graphs."""
