"""What a run shows to people: its log, its tables, its picture and its README. Each takes plain values."""
