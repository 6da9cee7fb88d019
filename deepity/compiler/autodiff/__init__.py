"""What is derived from traced code: its gradients."""
