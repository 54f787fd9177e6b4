"""What a job that records values writes down."""
