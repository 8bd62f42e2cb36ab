"""The commands. Each is a file with `add_arguments` and `main`, and a line in `_cli.COMMANDS`."""
