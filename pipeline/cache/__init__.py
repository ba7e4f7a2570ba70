"""Results that are kept between runs, under keys made from all that they follow from."""
