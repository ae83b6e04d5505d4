"""What feeds a cell and obeys its commands."""
