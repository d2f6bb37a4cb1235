"""Pure planning: from settings, shapes and strides to buffers and launches."""
