"""The public functions for use outside pytest."""
