"""What is kept on disk while a node is changed, and how the node is put back from it."""
