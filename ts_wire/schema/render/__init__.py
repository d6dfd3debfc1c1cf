"""What is made from a description: classes, listings for people, and a JSON Schema."""
