name: overfit
on:
  pull_request:
  # New dates and revised data change a verdict without any commit.
  schedule:
    - cron: "17 5 * * *"
permissions:
  contents: read

jobs:
  record:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        team: [equities, macro]
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: pip install -r requirements.txt
      - run: pytest --overfit-mode record tests/${{ matrix.team }}
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: ledger-${{ matrix.team }}
          path: .overfit
          include-hidden-files: true

  gate:
    needs: record
    # A skipped job counts as passed in branch protection, so this one always runs.
    if: always()
    runs-on: ubuntu-latest
    steps:
      - run: test "${{ needs.record.result }}" = success
      - uses: actions/checkout@v7
        with:
          fetch-depth: 0
          lfs: true
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      - run: pip install -r requirements.txt
      # Files are named by their content, so any number of shards can share one directory.
      - uses: actions/download-artifact@v8
        with:
          pattern: ledger-*
          path: shards
          merge-multiple: true
      - run: pytest-overfit ledger merge shards
      - run: pytest-overfit lint --base "origin/$GITHUB_BASE_REF" --format github
        if: github.event_name == 'pull_request'
      - run: pytest-overfit check --markdown "$GITHUB_STEP_SUMMARY"
