"""The engines that take single training steps: torch and MindSpore."""
