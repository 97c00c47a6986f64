# Named, so that one can be changed, added, or removed with null.
checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: ${run_dir}/checkpoints
  filename: step-{step}
  auto_insert_metric_name: false
  enable_version_counter: false
  every_n_train_steps: 500
throughput:
  _target_: shardtrain.strategy.throughput.Throughput
  every_n_steps: 20
