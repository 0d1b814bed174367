"""Images, videos and sounds: their sizes, pixels and spectrograms."""
