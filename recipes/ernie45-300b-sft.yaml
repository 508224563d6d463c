# ERNIE 4.5 300B-A47B, all weights, on 14 nodes of eight P800 cards, with the vendor's tp 8 x pp 14.
# It has not been run on a P800. See the plan with --dry-run, then run the same line on each node:
#   python -m harness.run ernie45-300b-sft.yaml data.train=TRAIN.jsonl data.eval=EVAL.jsonl
name: ernie45-300b-sft

cluster:
  device: xpu
  nnodes: 14
  nproc_per_node: 8

network:
  rdma: required

parallel:
  tp: 8
  pp: 14
  sequence_parallel: true

model:
  path: baidu/ERNIE-4.5-300B-A47B-PT

data:
  train: demo/train.jsonl  # sample data: name your own
  eval: demo/eval.jsonl
  max_length: 8192

train:
  epochs: 1
  global_batch_size: 56
  learning_rate: 1e-5
  min_learning_rate: 1e-6
  warmup_steps: 20
  weight_decay: 0.1
  adam_beta2: 0.95
  recompute: true
  save_steps: 200
  eval_steps: 200
