# A recommender whose embedding tables are never gathered, on made-up clicks.
defaults:
  - override /model: recommender
  - override /data: clicks
  - _self_

trainer:
  max_steps: 200
  val_check_interval: 50
  check_val_every_n_epoch: null

sharding:
  rules:
    # Ids travel to the rank that holds the row, and rows come back.
    tables: {match: [net.users.weight, net.items.weight], spec: chunk, lookup: true}
    score: {match: net.score, spec: replicate}
