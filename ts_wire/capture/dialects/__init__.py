"""What a message's frames mean."""
