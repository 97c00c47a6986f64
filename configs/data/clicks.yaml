# Made-up clicks for the recommender.
_target_: shardtrain.tasks.recommender.SyntheticClicks
users: ${model.users}
items: ${model.items}
samples: 200000
batch_size: 256  # per data rank
val_samples: 3072
seed: ${seed}
