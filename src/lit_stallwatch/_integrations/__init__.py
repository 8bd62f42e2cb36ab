"""Where the first release kept its classes. Pickles that it made, such as of a whole model, name these modules."""
