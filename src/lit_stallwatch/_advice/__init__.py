"""What to do about one sync: the words, the example and the edit."""
