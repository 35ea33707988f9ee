"""Find an answer in a submission, and load it from the cells of its file."""
