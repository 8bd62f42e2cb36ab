"""Live measurement. Everything here raises; the session catches."""
