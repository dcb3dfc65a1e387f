"""Table layouts: wide, long, month grid, trade list and summary."""
