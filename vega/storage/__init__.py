"""Where a task keeps its files, and how they are written so that a crash leaves none half done."""
