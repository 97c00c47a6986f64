# Every argument of Lightning's Trainer is a key, but for strategy, callbacks and logger.
accelerator: auto  # cuda where there is a GPU, else cpu
devices: auto      # ranks per node: what the launcher started, else all GPUs, else 2
num_nodes: auto    # what the launcher started, else 1
precision: 32-true
max_steps: -1
max_epochs: null
accumulate_grad_batches: 1
gradient_clip_val: null
log_every_n_steps: 1
enable_model_summary: false
