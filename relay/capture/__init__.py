"""Change capture: triggers note which rows change, and a job turns the notes into outbox rows."""
