# Tensor parallelism for models laid out like transformers' Llama (Mistral, Qwen, Gemma, SmolLM).
# The tensor size must divide the key-value heads. A tied head is cut with the embedding; an untied
# head and per-head norms follow the model's own tp_plan.
mesh:
  tensor: 2
rules:
  embedding: {match: "*embed_tokens", parallel: vocab}
  attn_in: {match: ["*.q_proj", "*.k_proj", "*.v_proj"], parallel: colwise}
  attn_out: {match: "*.o_proj", parallel: rowwise}
  mlp_in: {match: ["*.gate_proj", "*.up_proj"], parallel: colwise}
  mlp_out: {match: "*.down_proj", parallel: rowwise}
