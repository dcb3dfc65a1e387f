"""The joint null of a search: the distribution of its best score if no trial has skill."""
