"""Train from a checkout: `python train.py --help`. Installed, the same app is `shardtrain`."""

from shardtrain.cli.main import main

if __name__ == "__main__":
    main()
