"""All that is known of one loop, from a journal or from a trace."""
