"""What to do about each kind of sync, and the edits that remove one. The replay prices them in groups."""
