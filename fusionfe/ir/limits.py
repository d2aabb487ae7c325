"""The largest programs that get compiled."""

from fusionfe.records.program import Program

MOST_RECORDS = 200_000
MOST_DIMS = 32


def check_limits(program: Program) -> None:
    if len(program.records) > MOST_RECORDS:
        reason = f"a definition can have {MOST_RECORDS:,} ops, and this one has {len(program.records):,}"
        raise program.error(program.records[MOST_RECORDS], f"{reason}; split it into several")
    for record in program.records:
        if (rank := max((type.rank for type in record.types), default=0)) > MOST_DIMS:
            reason = f"a tensor can have {MOST_DIMS} dims, and this one has {rank}"
            raise program.error(record, f"{reason}; merge some with reshape")
