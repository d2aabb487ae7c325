"""The oracle: runs records in ATen and compares results with it. It shares nothing with `ir/`."""
