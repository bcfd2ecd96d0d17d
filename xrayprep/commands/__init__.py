"""What each command does, as a function from a source to an output."""
