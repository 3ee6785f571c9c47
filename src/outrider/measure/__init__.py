"""What training did."""
