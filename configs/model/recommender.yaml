# Two embedding tables and a small scoring network.
_target_: shardtrain.tasks.recommender.Recommender
users: 50000
items: 20000
width: 32
lr: 1.0e-2
