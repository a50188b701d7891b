"""The checks of the host for `seamless doctor`. None of them changes anything."""
