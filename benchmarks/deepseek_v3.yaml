# The shape of DeepSeek-V3 on 256 nodes of 8 GPUs: four experts of every layer on each card.
defaults:
  - llama_8b
  - _self_

model:
  config:
    model_type: deepseek_v3
    vocab_size: 129280
    hidden_size: 7168
    intermediate_size: 18432
    moe_intermediate_size: 2048
    num_hidden_layers: 61
    num_attention_heads: 128
    num_key_value_heads: 128
    n_routed_experts: 256
    num_experts_per_tok: 8

data:
  seq_len: 4096

trainer:
  num_nodes: 256

sharding:
  mesh: {expert: 64}

check:
  shrink:
    - model.config.vocab_size=256
    - model.config.hidden_size=64
    - model.config.intermediate_size=64
    - model.config.moe_intermediate_size=16
    - model.config.num_hidden_layers=4
    - model.config.num_attention_heads=2
    - model.config.num_key_value_heads=2
    - model.config.q_lora_rank=16
    - model.config.kv_lora_rank=16
    - model.config.n_routed_experts=32
    - data.path=null
    - data.val_path=null
    - data.tokenizer=bytes
    - data.seq_len=16
