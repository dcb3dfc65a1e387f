"""The linter. docs/lint.md lists the rules."""
