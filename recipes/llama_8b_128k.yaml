# The shape of Llama 3.1 8B at 131,072 tokens, on one node of 8 GPUs that share each sequence.
defaults:
  - llama_8b
  - _self_

model:
  config:
    max_position_embeddings: 131072

data:
  seq_len: 131072
  val_samples: 8

sharding:
  mesh: {context: 8}
