defaults:
  factors: factors.csv  # the market, size, value and stock momentum
  cost: 0.005           # 50 basis points on each unit traded: the smallest stocks are dear to short
