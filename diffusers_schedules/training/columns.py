"""Which column of a table holds what."""

from collections.abc import Sequence

from diffusers_schedules.checks import check_choice

LABEL_NAMES = ("label", "labels", "class", "category")
CAPTION_NAMES = ("text", "caption", "prompt")
# What a missing cell looks like once pandas, JSON or a spreadsheet has written it.
BLANKS = (None, "", "nan", "NaN", "[]", "#N/A")


def choose_column(
    flag: str, chosen: str | None, columns: Sequence[str], fitting: Sequence[str], needed: bool
) -> str | None:
    """The column that the user named, else the only one that fits. An unneeded ambiguous one is left out."""
    if chosen is not None:
        check_choice(f"`{flag}`", chosen, columns)
        return chosen
    if len(fitting) == 1:
        return fitting[0]
    if needed:
        problem = f"any of {', '.join(fitting)} would fit" if fitting else f"none of {', '.join(columns)} fits"
        raise ValueError(f"Name the column with `--{flag}`: {problem}.")
    return None


def named(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    return [column for column in columns if column.lower() in names]


def as_text(cell: object) -> str | None:
    """A label or caption; of several, the first."""
    return None if cell is None else str(cell[0] if isinstance(cell, list) and cell else cell).strip()
