"""A Django app that makes the relay's tables. Put `"relay.django"` in `INSTALLED_APPS`."""
