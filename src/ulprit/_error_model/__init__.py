"""What each kind of op may get wrong, and noisy runs that get it wrong in that way."""
