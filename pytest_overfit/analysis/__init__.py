"""Statistics of a family of trials."""
