# Every parameter is sharded evenly over all ranks. Any key of the sharding config can be added.
{}
