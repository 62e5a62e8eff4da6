"""What each graph expects of a record in the user's data."""
