"""What every layer shares. Standard library only."""
