"""Where the first release kept its callbacks. Pickles that it made, such as checkpoints, name these modules."""
