"""Plain records. Anything may import them; they import nothing of ours."""
