"""The commands: launch_server's flags and start-up, and the tools of `samebit`."""
