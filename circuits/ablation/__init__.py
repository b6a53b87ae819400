"""Testing edges by intervention: one at a time, or all at once."""
