"""What each run did and would write, kept so that later commands need no model."""
