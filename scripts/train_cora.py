"""Runs examples/train_cora.py."""

from examples.train_cora import main

if __name__ == "__main__":
    main()
