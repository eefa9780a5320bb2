"""The Docker backend: engine access, images, networks and Compose sidecars."""
