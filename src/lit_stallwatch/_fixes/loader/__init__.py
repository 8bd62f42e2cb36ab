"""Settings of a DataLoader. A wait for data, or at the start of an epoch, advises them."""
