csv:
  _target_: shardtrain.cli.metrics_file.MetricsFile
  path: ${run_dir}/metrics.csv
