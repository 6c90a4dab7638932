"""What a user calls: collectives, gradients, replicas and statistics."""
