"""Modules under the names that nvFuser has had. `install` puts this folder on the path."""
