"""What `tokenloom compare` runs. rows.py says what is compared, and jobs.py what is measured for it."""
