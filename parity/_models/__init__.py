"""Models of each framework as functions of their weights, and the pairing of those weights."""

from typing import Literal

Layout = Literal["auto", "same", "channels_last"]
