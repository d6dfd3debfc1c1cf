"""From a trainer's model to the fleet, over `torch.distributed`."""
