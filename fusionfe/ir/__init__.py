"""What a program means: sizes, index algebra, scalar expressions, the core graph, and the lowering to it."""
