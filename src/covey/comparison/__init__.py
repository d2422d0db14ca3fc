"""`covey compare`: training arms over seeds, and testing whether they differ by more than noise."""
