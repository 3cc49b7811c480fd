"""The `vlm-demo` command: one file for each subcommand."""
