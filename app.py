"""Entry point for Hugging Face Spaces; the same as `vlm-demo serve`."""

import sys

from vlm_demo.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))
