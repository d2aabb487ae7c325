"""A test case as plain data. Its repr is Python that builds it again."""

from typing import NamedTuple

import torch

from fusionfe import DataType, FusionDefinition

_MARGIN = 40  # Elements after the last of a memory's tensors, which must stay as they are.


class Input(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    memory: int  # Inputs with the same number are views of one tensor.
    values: str | int  # "quarters", "normal", "special", or the size of the dim that they index

    @property
    def end(self):
        return self.offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(self.shape, self.strides))


class Case(NamedTuple):
    lines: tuple[str, ...]  # statements that record into `fd`
    calls: tuple[tuple, ...]  # each has an Input or a number for each input of the definition
    schedules: int  # seeds the choice of a device description and of schedules; 0 leaves both alone
    literal_shapes: int  # calls after which kernels take their sizes as arguments

    def definition(self):
        with FusionDefinition() as fd:
            exec("\n".join(self.lines), {"fd": fd, "DataType": DataType})
        return fd

    def script(self, backend):
        return "\n".join(
            [
                "import torch",
                "from tests.fuzz.cases import Case, Input",
                "from tests.fuzz.checking import check",
                "",
                "lines = (",
                *(f"    {line!r}," for line in self.lines),
                ")",
                "calls = (",
                *(f"    {call!r}," for call in self.calls),
                ")",
                f"check(Case(lines, calls, {self.schedules}, {self.literal_shapes}), {backend!r})\n",
            ]
        )


def _values(dtype, count, kind, generator):
    if isinstance(kind, int):
        return torch.randint(max(kind, 1), (count,), generator=generator).to(dtype)
    if dtype.is_complex:
        return torch.view_as_complex(_values(dtype.to_real(), 2 * count, kind, generator).view(-1, 2))
    whole = torch.randint(-12, 13, (count,), generator=generator)
    if not dtype.is_floating_point:
        return whole > 0 if dtype is torch.bool else whole.to(dtype)
    # Sums of quarters are exact in any order, so one wrong element among many thousands shows.
    x = torch.randn(count, generator=generator, dtype=torch.float64) if kind == "normal" else whole / 4
    if kind == "special":
        places = torch.randint(count, (4,), generator=generator)
        x[places] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])
    return x.to(dtype)


def arguments(call, device="cpu"):
    """The arguments of a call, and the memories that hold them. Equal calls get equal values."""
    tensors = [x for x in call if isinstance(x, Input)]
    memories = {}
    for x in tensors:
        if x.memory not in memories:
            count = max(y.end for y in tensors if y.memory == x.memory) + _MARGIN
            generator = torch.Generator().manual_seed(x.memory)
            memories[x.memory] = _values(x.dtype, count, x.values, generator).to(device)
    views = [
        memories[x.memory].as_strided(x.shape, x.strides, x.offset) if isinstance(x, Input) else x
        for x in call
    ]
    return views, list(memories.values())
