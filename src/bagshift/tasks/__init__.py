"""What is predicted: one class for each kind of task."""
