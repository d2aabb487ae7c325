"""Benchmarks of fusionfe beside eager PyTorch, Inductor and nvFuser. Start with `python -m benchmarks -h`."""
