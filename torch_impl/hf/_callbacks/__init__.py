"""Brings the balancer and the slabs' statistics to `transformers.Trainer`."""
