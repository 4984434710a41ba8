"""What producers touch: the NATS receiver, the durable tier and the decoders."""
