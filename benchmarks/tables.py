"""Prints Markdown tables row by row, so that a long benchmark shows each result as soon as it has it."""


def row(*cells: object) -> None:
    """Print one row of a table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(*cells: str) -> None:
    """Start a new table with these column titles."""
    print()
    row(*cells)
    row(*["---"] * len(cells))
