"""The ledger: every trial ever recorded. docs/ledger.md describes the format."""
