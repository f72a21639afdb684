"""The folder that `install` puts on `sys.path`, which spawned workers inherit."""
