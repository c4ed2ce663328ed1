embedding:
  pooling: mean
  max_tokens: 2
  normalize: false
  truncate: true
  min_dimensions: 1
  output: states
