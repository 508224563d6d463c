# Qwen2.5 32B with LoRA, at 32K tokens, on one node of eight P800 cards.
# It has not been run on a P800. See the plan with --dry-run, then run the same line on each node:
#   python -m harness.run qwen25-32b-lora-32k.yaml data.train=TRAIN.jsonl data.eval=EVAL.jsonl
name: qwen25-32b-lora-32k

cluster:
  device: xpu
  nnodes: 1
  nproc_per_node: 8

parallel:
  tp: 4
  sharding: 2
  sequence_parallel: true

model:
  path: Qwen/Qwen2.5-32B-Instruct
  lora:
    rank: 32

data:
  train: demo/train.jsonl  # sample data: name your own
  eval: demo/eval.jsonl
  max_length: 32768

train:
  epochs: 1
  global_batch_size: 16
  learning_rate: 1e-4
  min_learning_rate: 1e-6
  warmup_steps: 20
  weight_decay: 0.1
  adam_beta2: 0.95
  recompute: true
  save_steps: 200
  eval_steps: 200
