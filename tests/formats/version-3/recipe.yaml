name: stored
output_dir: run
cluster: {device: cpu}
model: {path: ./tiny}
data: {train: data.jsonl, max_length: 64, packing: false}
train: {max_steps: 4, global_batch_size: 2, learning_rate: 1e-2, save_steps: 2}
recovery: {max_restarts: 0}
