"""Trains a model: python train.py --config=configs/gpt_collage.py [--config.KEY=VALUE ...]"""

import sys

from zoo.commands import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
