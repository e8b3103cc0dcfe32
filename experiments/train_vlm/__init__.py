"""One vision-language run with every component, on one device or many."""
