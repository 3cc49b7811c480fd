"""Entry point for Hugging Face Spaces; the same as `vlm-demo serve`."""

import sys

from vlm_demo.cli.process import run

if __name__ == "__main__":
    run(["serve", *sys.argv[1:]])
