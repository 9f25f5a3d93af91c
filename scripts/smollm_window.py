"""Runs examples/smollm_window.py."""

from examples.smollm_window import main

if __name__ == "__main__":
    main()
