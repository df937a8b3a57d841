"""What operators use: the command line, the console and the monitor."""
