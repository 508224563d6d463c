# A tiny ERNIE 3.0 with random weights learns to sort Chinese and English reviews, with the `paddlenlp` extra:
#   python -m harness.run ernie3-demo.yaml --local-nodes 2
# `python -m harness init ernie3-demo` makes the model. The sample data is model-written.
name: ernie3-demo

cluster:
  device: cpu

model:
  path: ./ernie3-demo/model

data:
  train: ernie3-demo/train.csv
  eval: ernie3-demo/eval.csv
  max_length: 32

train:
  epochs: 15
  global_batch_size: 24
  micro_batch_size: 12
  learning_rate: 2e-3
  warmup_steps: 5
  eval_steps: 25
