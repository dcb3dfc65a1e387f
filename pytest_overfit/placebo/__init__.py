"""Rerun the user's strategy and search on unpredictable placebo markets."""
