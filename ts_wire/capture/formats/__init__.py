"""Turns files, pipes and pastes into captured messages."""
