# A small GPT in plain torch.
_target_: shardtrain.tasks.gpt.GPT
vocab_size: 256
context: ${oc.select:data.seq_len,64}
width: 96
layers: 3
heads: 4
dropout: 0.0
optimizer: adamw
lr: 1.0e-3
weight_decay: 0.1
warmup_steps: 10
decay_steps: null  # null keeps the learning rate constant after the warm-up
prompt: "The "     # starts the sample shown after training; null shows none
