"""The sharded parameter, its op registry and its operations. It schedules nothing."""
