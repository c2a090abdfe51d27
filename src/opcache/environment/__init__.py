"""What is installed for this Python: torch, its GPU vendor and library folders, and the hardware that follows."""
