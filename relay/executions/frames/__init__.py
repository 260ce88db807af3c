"""The output of one attempt. Callers use it as `relay.frames`."""
