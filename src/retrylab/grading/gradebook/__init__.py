"""Storage of a class's grades: a JSON record, an editable CSV worksheet and a platform export."""
