"""Find each student's files, and read them as cells of code."""
