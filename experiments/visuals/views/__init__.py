"""What each command shows, chosen from its JSON document alone."""

from experiments.visuals.views import explain, sweep, validate

VIEWS = {"sweep": sweep.view, "explain": explain.view, "validate": validate.view}
