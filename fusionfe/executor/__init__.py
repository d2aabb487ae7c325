"""How a program runs: segments, plans, generated kernels and the reference evaluator."""
