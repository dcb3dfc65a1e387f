"""Parsing result files into raw tables."""
