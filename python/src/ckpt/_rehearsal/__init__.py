"""What a trainer tells `ckpt rehearse` about itself."""
