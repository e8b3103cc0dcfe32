"""A memory that is attached to a pretrained model."""
