"""What each release gave and stored, on data that is made from a seed. test_released.py and test_upgrade.py use it."""
