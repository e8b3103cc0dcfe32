"""Speed and memory, each as a ratio to a peer or floor measured in the same run."""
