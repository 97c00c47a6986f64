# The GPT on two cards, one with three times the memory of the other.
defaults:
  - gpt
  - _self_

trainer:
  devices: 2

sharding:
  rules:
    # Weights, gradients and optimizer state follow the shares. Activations are equal on both.
    by_memory: {match: "*", spec: chunk, shares: [3, 1]}
