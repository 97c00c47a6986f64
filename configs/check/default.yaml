# What dry_run=true checks.
stages: [plan, capacity, numerics]
steps: 3
memory: null
shrink: []
