# pre-commit omits deleted files from its list, so a file filter would skip a commit that only deletes.
- id: pytest-overfit-lint
  name: pytest-overfit lint
  description: Look for weak policies and weak evidence in overfit.yaml and the ledger.
  entry: pytest-overfit lint --plugin auto
  language: python
  pass_filenames: false
  always_run: true

- id: pytest-overfit-lint-system
  name: pytest-overfit lint
  description: The same in the project's own environment, for rules that import its packages.
  entry: pytest-overfit lint --plugin auto
  language: system
  pass_filenames: false
  always_run: true
