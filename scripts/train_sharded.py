"""Runs examples/train_sharded.py."""

from examples.train_sharded import main

if __name__ == "__main__":
    main()
