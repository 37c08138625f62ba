"""What `matchserve pairs` and `matchserve eval` are made of. Start reading at `job.py`."""
