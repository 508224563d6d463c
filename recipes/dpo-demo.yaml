# A tiny ERNIE 4.5 with random weights learns to prefer the right capital to a wrong one, on the CPU:
#   python -m harness.run dpo-demo.yaml
# `python -m harness init dpo-demo` makes the model. The sample data is model-written.
name: dpo-demo

cluster:
  device: cpu

model:
  path: ./dpo-demo/model

data:
  train: dpo-demo/train.jsonl
  eval: dpo-demo/eval.jsonl
  max_length: 96
  packing: false

train:
  objective: dpo
  dpo:
    beta: 0.1
    sft_weight: 1  # this model has had no SFT, so it must also learn the chosen replies
  max_steps: 90
  global_batch_size: 16
  micro_batch_size: 8
  learning_rate: 6e-3
  warmup_steps: 10
  eval_steps: 30
  sample_prompts:
    - What is the capital of France?
    - 中国的首都是哪里？
  sample_tokens: 12
