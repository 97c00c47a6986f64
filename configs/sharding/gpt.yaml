# Tensor parallelism for the built-in GPT. The tied head is cut with the embedding.
mesh:
  tensor: 2
rules:
  embedding: {match: "*embed", parallel: vocab}
  attn_in: {match: ["*.attn.q", "*.attn.k", "*.attn.v"], parallel: colwise}
  attn_out: {match: "*.attn.out", parallel: rowwise}
  mlp_in: {match: "*.mlp.up", parallel: colwise}
  mlp_out: {match: "*.mlp.down", parallel: rowwise}
