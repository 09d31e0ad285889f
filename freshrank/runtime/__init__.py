"""What both shells run on: the serial executor and the metrics."""
