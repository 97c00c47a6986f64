_target_: shardtrain.ShardedStrategy  # gets the top-level `sharding` config
async_save: false
save_trainable_only: false
deferred_init: false  # true builds the model without weights, and each rank fills in its shards
