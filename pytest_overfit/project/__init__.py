"""The project: its root and settings, its Python source, and its state at a git commit."""
