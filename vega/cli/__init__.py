"""The command-line programs and their terminal output."""
