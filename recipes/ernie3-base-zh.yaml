# Text classification with ernie-3.0-base-zh on two nodes of eight P800 cards, with the `paddlenlp` extra.
# It has not been run on a P800. See the plan with --dry-run, then run the same line on each node:
#   python -m harness.run ernie3-base-zh.yaml data.train=TRAIN.tsv data.eval=DEV.tsv
name: ernie3-base-zh

cluster:
  device: xpu
  nnodes: 2
  nproc_per_node: 8

network:
  rdma: required

model:
  path: ernie-3.0-base-zh

data:
  train: ernie3-demo/train.csv  # sample data: name your own
  eval: ernie3-demo/eval.csv
  max_length: 128

train:
  epochs: 3
  global_batch_size: 128
  micro_batch_size: 8
  learning_rate: 5e-5
  lr_schedule: linear
  weight_decay: 0.01
  eval_steps: 200
