"""What becomes of a finished run: its page, exports and predictions."""
