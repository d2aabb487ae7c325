"""Rewrites that make a traced graph faster, and its split into forward and backward."""
