# Qwen3 8B, all weights, on one node of eight P800 cards.
# It has not been run on a P800. See the plan with --dry-run, then run the same line on each node:
#   python -m harness.run qwen3-8b-sft.yaml data.train=TRAIN.jsonl data.eval=EVAL.jsonl
name: qwen3-8b-sft

cluster:
  device: xpu
  nnodes: 1
  nproc_per_node: 8

parallel:
  tp: 2
  sharding: 4
  sequence_parallel: true

model:
  path: Qwen/Qwen3-8B

data:
  train: demo/train.jsonl  # sample data: name your own
  eval: demo/eval.jsonl
  max_length: 8192

train:
  epochs: 1
  global_batch_size: 32
  learning_rate: 1e-5
  min_learning_rate: 1e-6
  warmup_steps: 20
  weight_decay: 0.1
  adam_beta2: 0.95
  recompute: true
  save_steps: 200
  eval_steps: 200
