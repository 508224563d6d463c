# ERNIE 4.5 21B-A3B, continued pretraining, on two nodes of eight P800 cards, with the vendor's tp 4.
# It has not been run on a P800. See the plan with --dry-run, then run the same line on each node:
#   python -m harness.run ernie45-21b-pretrain.yaml data.train=CORPUS data.eval=EVAL.jsonl
name: ernie45-21b-pretrain

cluster:
  device: xpu
  nnodes: 2
  nproc_per_node: 8

network:
  rdma: required

parallel:
  tp: 4
  sharding: 4
  sequence_parallel: true

model:
  path: baidu/ERNIE-4.5-21B-A3B-Base-PT

data:
  train: pretrain-demo/train.txt  # sample data: name your own
  eval: pretrain-demo/eval.jsonl
  max_length: 8192

train:
  objective: pretrain
  epochs: 1
  global_batch_size: 128
  learning_rate: 1e-5
  min_learning_rate: 1e-6
  warmup_steps: 20
  weight_decay: 0.1
  adam_beta2: 0.95
  recompute: true
  save_steps: 200
  eval_steps: 200
