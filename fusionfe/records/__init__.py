"""What the user said: handles, the ops, their dtype and shape rules, and printing."""
