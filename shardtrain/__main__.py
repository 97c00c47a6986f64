"""`python -m shardtrain`, for launchers that start a module."""

from shardtrain.cli.main import main

if __name__ == "__main__":
    main()
