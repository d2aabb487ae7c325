"""Keeps results right where torch's tracing or partitioning would get them wrong."""
