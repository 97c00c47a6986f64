# Tensor parallelism for transformers' GPT-2. c_attn holds query, key and value side by side, and
# the attention cuts them apart at split_size. A tied head is cut with the embedding.
mesh:
  tensor: 2
rules:
  embedding: {match: "*wte", parallel: vocab}
  attn_in:
    match: "*.attn.c_attn"
    parallel: colwise
    fused: [1, 1, 1]
    divide: [split_size, num_heads]
  attn_out: {match: "*.attn.c_proj", parallel: rowwise}
  mlp_in: {match: "*.mlp.c_fc", parallel: colwise}
  mlp_out: {match: "*.mlp.c_proj", parallel: rowwise}
