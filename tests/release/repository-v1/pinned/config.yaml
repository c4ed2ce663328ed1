version: 010
keep_versions: 2
max_batch_size: 16
max_wait_ms: 1.5
max_queue_ms: 1e4
max_queue_size: 7
independent_rows: true
warm_up: false
threads: 1
inputs:
  x: {name: features, dtype: float32, shape: [-1, 3]}
outputs:
  y: scores
labels: [low, middle, high]
