default:
  image: python:3.15
  before_script:
    - pip install -r requirements.txt

workflow:
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    # Add a nightly pipeline schedule: new dates and revised data change a verdict without any commit.
    - if: $CI_PIPELINE_SOURCE == "schedule"

record:
  parallel:
    matrix:
      - TEAM: [equities, macro]
  script:
    - pytest --overfit-mode record "tests/$TEAM"
  artifacts:
    when: always
    paths: [.overfit/]

# Files are named by their content, so unpacking every shard's artifact merges the ledgers.
gate:
  needs: [record]
  variables:
    GIT_DEPTH: "0"
  script:
    - pytest-overfit lint --base "${CI_MERGE_REQUEST_DIFF_BASE_SHA:-HEAD}"
    - pytest-overfit check --json overfit.json
  artifacts:
    when: always
    paths: [overfit.json]
