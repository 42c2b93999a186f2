"""`pack_stream`: its buffer, and the state from which it resumes."""
