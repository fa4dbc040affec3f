"""accelerate launch examples/train.py [flags]; `--help` lists them."""

import sys

from diffusers_schedules.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
