"""Automatic parking: tell use from noise, decide when a VM parks, and say when it must wake."""
