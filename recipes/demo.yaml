# A tiny ERNIE 4.5 with random weights learns twelve capitals in Chinese and English, on two CPU cores:
#   python -m harness.run demo.yaml --local-nodes 2
# `python -m harness init` makes the model. The sample data is model-written.
name: demo

cluster:
  device: cpu

parallel:
  tp: 2
  pp: 2

model:
  path: ./demo/model

data:
  train: demo/train.jsonl
  eval: demo/eval.jsonl
  max_length: 96

train:
  max_steps: 90
  global_batch_size: 8
  micro_batch_size: 4
  learning_rate: 6e-3
  warmup_steps: 10
  eval_steps: 30
  sample_prompts:
    - What is the capital of France?
    - 中国的首都是哪里？
  sample_tokens: 12
