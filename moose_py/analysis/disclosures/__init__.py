"""Says who learns what from a program, and which of its reveals deserve a second look."""
