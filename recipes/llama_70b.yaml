# The shape of Llama 3 70B on 64 nodes of 8 GPUs: tensor parallel within a node, sharded across them.
defaults:
  - llama_8b
  - override /sharding: llama
  - _self_

model:
  config:
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
  lr: 1.5e-4

trainer:
  num_nodes: 64

sharding:
  mesh: {tensor: 8}
  sequence_parallel: true
  selective_checkpointing: true
