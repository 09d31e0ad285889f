"""What in the inputs does not fit, for `validate`, `replay` and a deployment alike."""
