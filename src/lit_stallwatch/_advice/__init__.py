"""Works out what to do about one sync: the advice, an example, and an edit to the user's source."""
