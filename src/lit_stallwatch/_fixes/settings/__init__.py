"""Switches of torch and of its Trainers. Each gives a finding of its own."""
