"""The parts that the screens are composed of."""
