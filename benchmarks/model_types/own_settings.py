"""What some types need beyond the general sizes, to be like the models that their makers publish."""

OWN_SETTINGS = {}
