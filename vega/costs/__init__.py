"""What trials cost, and how a budget is shared. Plain arithmetic: nothing here runs or reads anything."""
