"""A GPU, or the part of one that a context may use, as far as schedules depend on it."""

from dataclasses import dataclass

_RESERVED_SHARED = 1024  # bytes that the driver takes for each resident block


@dataclass(frozen=True)
class Target:
    name: str
    arch: int  # 90 for sm_90
    sms: int
    threads_per_sm: int
    blocks_per_sm: int
    registers_per_sm: int
    shared_per_sm: int  # bytes
    shared_per_block: int  # bytes, after opting in
    max_cluster: int  # 1 without clusters
    bandwidth: float  # bytes a second

    @property
    def shared_unit(self) -> int:
        """Shared memory is handed out in multiples of so many bytes."""
        return 256 if self.arch < 80 else 128

    def shared_for(self, blocks_per_sm: int) -> int:
        """The most bytes that a block can have if so many are to be resident on an SM."""
        share = self.shared_per_sm // blocks_per_sm // self.shared_unit * self.shared_unit
        return min(share - _RESERVED_SHARED, self.shared_per_block)

    def blocks_with(self, shared_bytes: int) -> int:
        """How many blocks with so much shared memory fit on an SM."""
        units = -(-(shared_bytes + _RESERVED_SHARED) // self.shared_unit)
        return self.shared_per_sm // (units * self.shared_unit)
