"""What is behind `Client.match_many`: pairs are grouped into requests, and features are sent only once."""
