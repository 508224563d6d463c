# A tiny ERNIE 4.5 with random weights learns eight capitals from plain text, on the CPU:
#   python -m harness.run pretrain-demo.yaml
# `python -m harness init pretrain-demo` makes the model. The sample data is model-written.
name: pretrain-demo

cluster:
  device: cpu

model:
  path: ./pretrain-demo/model

data:
  train: pretrain-demo/train.txt
  eval: pretrain-demo/eval.jsonl  # a part of the training text: a model this small can only memorise
  max_length: 64

train:
  objective: pretrain
  max_steps: 90
  global_batch_size: 4
  micro_batch_size: 2
  learning_rate: 6e-3
  warmup_steps: 10
  eval_steps: 30
  sample_prompts:
    - The capital of France is
    - The capital of Peru is
  sample_tokens: 12
