# Tensor parallelism for models laid out like transformers' BERT (RoBERTa, ELECTRA).
# A tied masked-language head is cut with the embedding, and so is its bias.
mesh:
  tensor: 2
rules:
  embedding: {match: "*.word_embeddings", parallel: vocab}
  attn_in:
    match: ["*attention.self.query", "*attention.self.key", "*attention.self.value"]
    parallel: colwise
    divide: [num_attention_heads, all_head_size]
  attn_out: {match: "*attention.output.dense", parallel: rowwise}
  mlp_in: {match: "*.intermediate.dense", parallel: colwise}
  mlp_out: {match: "*.layer.*[0-9].output.dense", parallel: rowwise}
