"""What happened on a host, as events, and the notices that tell of them."""
