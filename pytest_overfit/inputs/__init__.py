"""Conversion of user input to trials."""
