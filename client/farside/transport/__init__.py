"""gRPC channels, credentials and bulk transfer."""
