# ERNIE 4.5 0.3B learns to call tools: all weights, on one node of eight P800 cards.
# It has not been run on a P800. See the plan with --dry-run, then run the same line on each node:
#   python -m harness.run ernie45-0.3b-tools.yaml data.train=TRAIN.jsonl data.eval=EVAL.jsonl
name: ernie45-0.3b-tools

cluster:
  device: xpu
  nnodes: 1
  nproc_per_node: 8

parallel:
  sharding: 8

model:
  path: baidu/ERNIE-4.5-0.3B-PT

data:
  train: tools/train.jsonl  # model-written sample data: name your own
  chat_template: tools/template.jinja  # the model's own has no tools; this one is saved with the result
  max_length: 8192

train:
  epochs: 1
  global_batch_size: 32
  learning_rate: 1e-5
  min_learning_rate: 1e-6
  warmup_steps: 20
  weight_decay: 0.1
  adam_beta2: 0.95
  save_steps: 200
  eval_steps: 200
