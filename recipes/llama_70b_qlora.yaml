# QLoRA on the shape of Llama 3 70B, on two cards of 24 GiB. For real weights, set model.pretrained.
defaults:
  - llama_8b
  - _self_

model:
  config:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
  quantise: nf4
  lr: 1.0e-4

data:
  seq_len: 2048

trainer:
  devices: 2

strategy:
  save_trainable_only: true

sharding:
  offload: all

check:
  memory: 24GiB
