"""Text, Markdown, HTML and scalars. Formats, and never diagnoses."""
