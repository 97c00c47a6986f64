# The shape of Mixtral 8x7B on 8 nodes of 8 GPUs. Each card of a node runs one expert of every layer,
# whose weights are sharded across the nodes.
defaults:
  - llama_8b
  - _self_

model:
  config:
    model_type: mixtral
    vocab_size: 32000
    num_local_experts: 8
    num_experts_per_tok: 2
    output_router_logits: true  # adds the loss that balances the experts
    router_aux_loss_coef: 0.02
    max_position_embeddings: 32768
    rope_parameters: {rope_theta: 1000000.0}

data:
  seq_len: 4096

trainer:
  num_nodes: 8

sharding:
  mesh: {expert: 8}

callbacks:
  expert_load:
    _target_: shardtrain.strategy.expert_load.ExpertLoad
    every_n_steps: 20
