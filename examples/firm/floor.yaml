# The firm's floor. It would normally live in a repository that the head of research owns.
version: 1
require_claims: true
defaults:
  max_fwer: 0.05
  min_observations: 120
  max_loss: 0.3  # the firm's own check, declared in conftest.py
locked: [max_fwer, max_loss, min_observations, method, require_claims]
