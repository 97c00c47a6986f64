# Fine-tune pretrained distilgpt2, each layer split between two tensor ranks.
defaults:
  - override /model: causal_lm
  - override /sharding: gpt2
  - _self_

model:
  pretrained: distilbert/distilgpt2
  lr: 1.0e-4
  warmup_steps: 5
  prompt: "The for statement"

data:
  tokenizer: ${model.pretrained}
  seq_len: 64
  batch_size: 4
  val_samples: 24

trainer:
  max_steps: 30
  gradient_clip_val: 1.0
  val_check_interval: 15
  check_val_every_n_epoch: null

strategy:
  deferred_init: true  # each rank reads only its own part of the pretrained weights

sharding:
  mesh: {tensor: 2}
