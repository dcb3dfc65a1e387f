"""The data model: trials, dates, alignment and walk-forward segments."""
