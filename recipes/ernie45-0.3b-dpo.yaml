# ERNIE 4.5 0.3B, DPO of all weights, on one node of eight P800 cards.
# It has not been run on a P800. See the plan with --dry-run, then run the same line on each node:
#   python -m harness.run ernie45-0.3b-dpo.yaml data.train=TRAIN.jsonl data.eval=EVAL.jsonl
name: ernie45-0.3b-dpo

cluster:
  device: xpu
  nnodes: 1
  nproc_per_node: 8

parallel:
  sharding: 8

model:
  path: baidu/ERNIE-4.5-0.3B-PT

data:
  train: dpo-demo/train.jsonl  # sample data: name your own
  eval: dpo-demo/eval.jsonl
  max_length: 4096  # for each side of a pair

train:
  objective: dpo
  dpo:
    loss: sigmoid
    beta: 0.1
  epochs: 1
  global_batch_size: 32
  learning_rate: 1e-6
  min_learning_rate: 1e-7
  warmup_steps: 20
  weight_decay: 0.1
  adam_beta2: 0.95
  save_steps: 200
  eval_steps: 200
