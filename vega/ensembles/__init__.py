"""Making one model of many: choosing and weighing them, fitting them into the limits, and judging the result."""
