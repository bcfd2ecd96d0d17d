"""`qualify`: the evidence that a detector finds what it must."""
