defaults:
  cost: 0.0005
