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
_B200 = replace(_H100, name="b200", arch=100, sms=148, bandwidth=7.2e12)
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
_TARGETS = (_A100, _H100, _B200, _TINY)


def target_named(name: str) -> Target:
    for target in _TARGETS:
        if target.name == name:
            return target
    known = ", ".join(repr(target.name) for target in _TARGETS)
    raise ValueError(f"unknown target {name!r}: expected one of {known}")
