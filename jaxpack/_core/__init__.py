"""What both backends share: the index arithmetic, the checks and their messages."""
