"""What the user said: handles, the table of ops, programs, their shapes, printing and verifying."""

from fusionfe.records import ops  # Its modules fill the table.
from fusionfe.records.verifier import MalformedProgram, verify

__all__ = ["MalformedProgram", "ops", "verify"]
