"""Devices that plans can be made for by name, on any machine."""

from dataclasses import replace

from fusionfe.executor.runtime.interface import Target

_H100 = Target(
    name="h100",
    arch=90,
    sms=132,
    threads_per_sm=2048,
    blocks_per_sm=32,
    registers_per_sm=65536,
    shared_per_sm=228 << 10,
    shared_per_block=227 << 10,
    max_cluster=16,
    bandwidth=3.06e12,  # That of a measured copy. The other cards' are 90% of their data sheets'.
)
_A100 = replace(
    _H100,
    name="a100",
    arch=80,
    sms=108,
    shared_per_sm=164 << 10,
    shared_per_block=163 << 10,
    max_cluster=1,
    bandwidth=1.83e12,
)
_H200 = replace(_H100, name="h200", bandwidth=4.32e12)
_B200 = replace(_H100, name="b200", arch=100, sms=148, bandwidth=7.2e12)
_T4 = Target(
    name="t4",
    arch=75,
    sms=40,
    threads_per_sm=1024,
    blocks_per_sm=16,
    registers_per_sm=65536,
    shared_per_sm=64 << 10,
    shared_per_block=64 << 10,
    max_cluster=1,
    bandwidth=2.88e11,
)
_L4 = Target(
    name="l4",
    arch=89,
    sms=58,
    threads_per_sm=1536,
    blocks_per_sm=24,
    registers_per_sm=65536,
    shared_per_sm=100 << 10,
    shared_per_block=99 << 10,
    max_cluster=1,
    bandwidth=2.7e11,
)
_L40S = replace(_L4, name="l40s", sms=142, bandwidth=7.78e11)
_RTX4090 = replace(_L4, name="rtx4090", sms=128, bandwidth=9.07e11)
_RTX5090 = replace(_L4, name="rtx5090", arch=120, sms=170, max_cluster=8, bandwidth=1.61e12)
# So small that tensors which the emulator runs quickly reach every plan.
_TINY = replace(
    _H100,
    name="tiny",
    sms=4,
    blocks_per_sm=4,
    shared_per_sm=17 << 10,
    shared_per_block=16 << 10,
    max_cluster=4,
    bandwidth=1e10,
)
CARDS = (_T4, _A100, _L4, _L40S, _RTX4090, _H100, _H200, _B200, _RTX5090)
_TARGETS = (*CARDS, _TINY)


def target_named(name: str) -> Target:
    """Case and spaces do not count: "RTX 4090" is "rtx4090"."""
    for target in _TARGETS:
        if target.name == name.lower().replace(" ", ""):
            return target
    known = ", ".join(repr(target.name) for target in _TARGETS)
    raise ValueError(f"unknown target {name!r}: expected one of {known}")
